"""Puts the runtime lock into the C that Cython has generated, for free-threaded Python.

Taking and dropping it by hand would need a line at each of some thousands of places, and one that
was missed would be a silent race. Cython marks them all: where a function begins and ends, calls
an object, gives up a reference, or lets go of the GIL. So each mark is renamed to its counterpart
in lock.h. A mark that is missing, or a kind of call that is not known here, stops the build.
"""

import re
from pathlib import Path

from setuptools import Extension

HEADER = Path("rpcfast/_runtime/lock.h")

# These do not take the lock. They guard what they share by other means, or take it by hand.
UNLOCKED_MODULES = {
    "rpcfast._code.snapshots",
    "rpcfast._core",
    "rpcfast._observe.observer",
    "rpcfast._observe.record",
    "rpcfast._serialize.pickling",
    "rpcfast._serialize.plain",
    "rpcfast._serialize.short_values",
    "rpcfast._torch.dense",
    "rpcfast.profiler._buffer",
    "rpcfast.profiler._sinks",
}

RENAMED = {
    "__Pyx_RefNannyFinishContext(": "RESTORE_LOCK(",
    "PyEval_SaveThread(": "detach_unlocked(",
    "PyEval_RestoreThread(": "attach_again(",
    "PyErr_CheckSignals()": "UNLOCKED(PyErr_CheckSignals())",
    "__Pyx_RefNannyDeclarations": "LOCK_DECLARATIONS",
    "__Pyx_PyObject_FastCall(": "CALL(",
    "__Pyx_PyObject_FastCallMethod(": "CALL_METHOD(",
    "__Pyx_Object_VectorcallKwds(": "CALL_WITH_NAMES(",
    "__Pyx_Object_VectorcallMethodKwds(": "CALL_METHOD_WITH_NAMES(",
    "__Pyx_PyObject_FastCallDict(": "CALL_WITH_DICT(",
    "__Pyx_PyObject_CallNoArg(": "CALL_WITH_NONE(",
    "__Pyx_PyObject_CallOneArg(": "CALL_WITH_ONE(",
    "__Pyx_PyObject_Call(": "call_tuple(",
    "PyObject_Call(": "call_tuple(",
    "__Pyx_DECREF(": "RELEASE(",
    "__Pyx_XDECREF(": "RELEASE_IF_ANY(",
    "Py_XDECREF(": "RELEASE_IF_ANY(",
    "__Pyx_DECREF_SET(": "REPLACE(",
    "__Pyx_XDECREF_SET(": "REPLACE(",
    "Py_CLEAR(": "CLEAR(",
    "__Pyx_ExceptionReset(": "END_HANDLING(",
    "PyObject_IsInstance(": "IS_INSTANCE(",
    **{
        f"{name}(": f"ASK({name}, "
        for name in ("__Pyx_GetAttr", "__Pyx_GetAttr3", "__Pyx_HasAttr", "PyObject_Repr")
    },
    **{
        f"{name}(": f"DELEGATE({name}, "
        for name in ("__Pyx_Coroutine_Yield_From", "__Pyx_Generator_Yield_From")
    },
}
MARK = re.compile(r"\b(?:{})".format("|".join(map(re.escape, RENAMED))))
ENTRY = re.compile(r'__Pyx_RefNannySetupContext\("[^"]*", 0\)')
# What is left calls a builtin type's method, or a slot of our own.
UNKNOWN = re.compile(
    r"\b__Pyx_(?!CallUnboundCMethod|CallNewInit|CallTp|PyCallable_)\w*(?:Call|Vectorcall)\w*\("
    r"|\b__Pyx_RefNanny\w+"
)


def add_lock(extension: Extension) -> None:
    """Replace the extension's generated source by one that has the lock."""
    source = Path(extension.sources[0])
    text = source.read_text(encoding="utf-8")
    start = text.index("/* #### Code section: module_code ### */")
    end = text.index("/* #### Code section: initfunc_declarations ### */")
    entry = "NOTE_LOCK_ON_ENTRY()" if extension.name in UNLOCKED_MODULES else "LOCK_ON_ENTRY()"
    code, entries = ENTRY.subn(entry, text[start:end])
    code = MARK.sub(lambda mark: RENAMED[mark[0]], code)
    unknown = UNKNOWN.search(code)
    if unknown or not entries:
        raise SystemExit(f"{source}: this Cython writes {unknown}, where the lock has no place")
    locked = source.with_suffix(".locked.c")
    text = f'{text[:start]}#include "{HEADER.name}"\n{code}{text[end:]}'
    if not locked.exists() or locked.read_text(encoding="utf-8") != text:
        locked.write_text(text, encoding="utf-8")
    extension.sources = [str(locked)]
    extension.depends.append(str(HEADER))
    extension.include_dirs.append(str(HEADER.parent))
    extension.define_macros.append(("RPCFAST_HAS_LOCK", None))
