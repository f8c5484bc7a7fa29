# Requests to Linux's scheduler. On other systems they do nothing.

cdef extern from * nogil:
    """
    #include <sched.h>
    #include <sys/resource.h>
    #ifdef __linux__
    static inline int schedule_as_batch(int thread, int batch) {
        struct sched_param none = {0};
        int policy = sched_getscheduler(thread);
        if (policy != SCHED_OTHER && policy != SCHED_BATCH) return -1;
        return sched_setscheduler(thread, batch ? SCHED_BATCH : SCHED_OTHER, &none);
    }
    static inline long take_displacements(void) {
        static _Thread_local long seen;
        struct rusage usage;
        long before = seen;
        if (getrusage(RUSAGE_THREAD, &usage) == 0) seen = usage.ru_nivcsw;
        return seen - before;
    }
    static inline void change_core(void) {
        cpu_set_t allowed, others;
        if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
        others = allowed;
        CPU_CLR(sched_getcpu(), &others);
        if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
            sched_setaffinity(0, sizeof allowed, &allowed);
    }
    #else
    #define schedule_as_batch(thread, batch) (-1)
    #define take_displacements() 0
    #define change_core()
    #endif
    """
    # Between SCHED_BATCH and SCHED_OTHER, which needs no privilege. Fails under any other policy.
    int schedule_as_batch(int thread, bint batch)
    # How often this thread has lost its core to another since it last asked.
    long take_displacements()
    # Move this thread to another of the cores that it may use, and leave it free to use them all.
    void change_core()
