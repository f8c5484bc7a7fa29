# Requests to Linux's scheduler. On other systems they do nothing.

cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <sched.h>
    #include <stdio.h>
    #include <sys/resource.h>
    #include <unistd.h>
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
    static inline int has_core_for_each(void) {
        cpu_set_t allowed;
        char load[64] = "";
        int runnable, file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
        if (file < 0) return 0;
        ssize_t size = read(file, load, sizeof load - 1);
        close(file);
        return size > 0 && sscanf(load, "%*s %*s %*s %d", &runnable) == 1
            && sched_getaffinity(0, sizeof allowed, &allowed) == 0
            && runnable <= CPU_COUNT(&allowed);
    }
    #define present_core() sched_getcpu()
    typedef struct { cpu_set_t allowed, narrowed, of_main; } Cores;
    static inline void keep_off_core(int thread, int core, Cores* cores) {
        cpu_set_t present, of_main;
        if (sched_getaffinity(thread, sizeof present, &present) != 0) return;
        if (sched_getaffinity(getpid(), sizeof of_main, &of_main) != 0) return;
        /* A choice that happens to equal ours shows in that the main thread was given it too. */
        if (!CPU_EQUAL(&present, &cores->narrowed)
            || (CPU_EQUAL(&present, &of_main) && !CPU_EQUAL(&of_main, &cores->of_main)))
            cores->allowed = present;
        cores->of_main = of_main;
        cores->narrowed = cores->allowed;
        if (core >= 0 && CPU_COUNT(&cores->allowed) > 1) CPU_CLR(core, &cores->narrowed);
        if (!CPU_EQUAL(&present, &cores->narrowed))
            sched_setaffinity(thread, sizeof present, &cores->narrowed);
    }
    #else
    #define present_core() 0
    typedef struct { int unused; } Cores;
    #define keep_off_core(thread, core, cores)
    #define schedule_as_batch(thread, batch) (-1)
    #define take_displacements() 0
    #define change_core()
    #define has_core_for_each() 0
    #endif
    """
    # Between SCHED_BATCH and SCHED_OTHER, which needs no privilege. Fails under any other policy.
    int schedule_as_batch(int thread, bint batch)
    # How often this thread has lost its core to another since it last asked.
    long take_displacements()
    # Move this thread to another of the cores that it may use, and leave it free to use them all.
    void change_core()
    # Whether this thread may use as many cores as the host has threads that want one now.
    bint has_core_for_each()
    int present_core()

    ctypedef struct Cores:  # zeroed at first
        pass
    # Take one core from a thread, or none if negative, and give back the one taken before. Cores
    # that someone else has chosen for it meanwhile become its own.
    void keep_off_core(int thread, int core, Cores* cores)
