# The compiler's C11 atomics, which are right on ARM as on x86. Those with no order in their name
# are sequentially consistent.

from libc.stdint cimport uint64_t


cdef extern from * nogil:
    """
    #define rpcfast_load(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    #define rpcfast_load_acquire(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define rpcfast_store_release(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define rpcfast_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    #define rpcfast_fetch_or(place, bits) __atomic_fetch_or(place, bits, __ATOMIC_SEQ_CST)
    #define rpcfast_fetch_and(place, bits) __atomic_fetch_and(place, bits, __ATOMIC_SEQ_CST)
    #if defined(__x86_64__)
    #define rpcfast_pause() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define rpcfast_pause() __asm__ __volatile__("isb")
    #else
    #define rpcfast_pause()
    #endif
    """
    uint64_t load "rpcfast_load"(void* place)
    uint64_t load_acquire "rpcfast_load_acquire"(uint64_t* place)
    void store_release "rpcfast_store_release"(uint64_t* place, uint64_t value)
    uint64_t swap "rpcfast_swap"(void* place, uint64_t value)
    uint64_t fetch_or "rpcfast_fetch_or"(uint64_t* place, uint64_t bits)
    uint64_t fetch_and "rpcfast_fetch_and"(uint64_t* place, uint64_t bits)
    bint replace "__sync_bool_compare_and_swap"(void* place, uint64_t old, uint64_t value)
    void pause "rpcfast_pause"()
