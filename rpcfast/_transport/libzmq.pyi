# Only other Cython modules use this one, through libzmq.pxd.
