# Only other Cython modules use this one, through copying.pxd.
