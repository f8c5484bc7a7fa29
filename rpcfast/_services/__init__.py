"""Named objects that a group keeps running, and the handles that call them."""
