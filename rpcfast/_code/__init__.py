"""Sends code: a mirror of each caller's `__main__` on its workers, and the user's own modules.

docs/sending-code.md states the rule. The words are these:

- A *namespace* is the globals of `__main__`, or the members of one class. Its *origin* is the
  process that made it, and any other process that has it has a *mirror*.
- A *version* is one value of one name, pickled. The origin keeps a *binding* for each name, to tell
  when it needs a new version. A worker keeps a *copy* for each version that it was sent.
- A call *uses* the versions that its code reaches. They are delivered ahead of it, once to each
  worker, and the call names them by one number. The worker *installs* those that its mirror lacks.

    origin                                                worker
    bindings.py -> gathering.py -> exchange.py  ========  exchange.py -> mirror.py -> overlap.py
    sources.py  ---------------->                                     -> importer.py
"""
