/* The runtime lock, which takes the GIL's place on free-threaded Python.
 *
 * build_support/runtime_lock.py puts these in the place of Cython's own calls, so that compiled
 * code can count on what the GIL gives it: no other thread comes between two steps, unless one of
 * them runs Python code or blocks. "Threads" in docs/architecture.md has the rules.
 *
 * A thread holds the lock or does not, and each function leaves that as it found it. Nothing is
 * counted, so code that calls back in, such as a finalizer, cannot deadlock on it.
 */

#include <errno.h>
#include <pthread.h>

typedef struct {
    pthread_mutex_t mutex;
    uintptr_t owner;
} RuntimeLock;

static RuntimeLock *runtime_lock;

static void reset_runtime_lock(void) { *runtime_lock = (RuntimeLock){PTHREAD_MUTEX_INITIALIZER}; }

/* Each extension has a copy of this file, and the first to be loaded makes the lock for all. */
__attribute__((constructor)) static void find_runtime_lock(void) {
    static RuntimeLock own = {PTHREAD_MUTEX_INITIALIZER};
    static const char name[] = "rpcfast.runtime_lock";
    PyObject *shared = PyInterpreterState_GetDict(PyInterpreterState_Get()), *first = NULL;
    PyObject *key = PyUnicode_FromString(name), *offered = PyCapsule_New(&own, name, NULL);
    if (!shared || !key || !offered || PyDict_SetDefaultRef(shared, key, offered, &first) < 0)
        Py_FatalError("rpcfast has no memory for its lock");
    runtime_lock = PyCapsule_GetPointer(first, name);
    if (runtime_lock == &own) pthread_atfork(NULL, NULL, reset_runtime_lock);
    Py_DECREF(first);
    Py_DECREF(offered);
    Py_DECREF(key);
}

static inline int lock_is_held(void) {
    return __atomic_load_n(&runtime_lock->owner, __ATOMIC_RELAXED) == _Py_ThreadId();
}

enum { TRIES = 200 };  /* most sections are over long before these are */

/* A thread that has slept lets go of the mutex before it returns to Python, which may keep it
 * waiting: for a collection, or for the GIL that some other extension has turned on. */
static void lock_mutex(pthread_mutex_t *mutex) {
    for (int tries = 1; pthread_mutex_trylock(mutex); tries++) {
        if (tries % TRIES) continue;
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(mutex);
        pthread_mutex_unlock(mutex);
        Py_END_ALLOW_THREADS
    }
}

/* At exit one thread is left, and the last to have the mutex may have been stopped for good. */
__attribute__((noinline)) static void switch_lock(int hold) {
    int saved_errno = errno, is_alone = Py_IsFinalizing();
    if (hold && !is_alone) lock_mutex(&runtime_lock->mutex);
    __atomic_store_n(&runtime_lock->owner, hold ? _Py_ThreadId() : 0, __ATOMIC_RELAXED);
    if (!hold && !is_alone) pthread_mutex_unlock(&runtime_lock->mutex);
    errno = saved_errno;
}

/* Returns whether it was held. */
static inline int set_lock(int hold) {
    int was_held = lock_is_held();
    if (hold != was_held) switch_lock(hold);
    return was_held;
}

#define LOCK_DECLARATIONS int lock_was_held = 0;
#define LOCK_ON_ENTRY() (lock_was_held = set_lock(1))
#define NOTE_LOCK_ON_ENTRY() (lock_was_held = lock_is_held())
#define RESTORE_LOCK() set_lock(lock_was_held)
/* These do not compile in a function that would not restore the lock. */
#define rpcfast_take_lock() ((void)lock_was_held, set_lock(1))
#define rpcfast_drop_lock() ((void)lock_was_held, set_lock(0))
#define rpcfast_holds_lock() lock_is_held()

#define UNLOCKED(expression)                       \
    ({                                             \
        int held_before = set_lock(0);             \
        __auto_type outcome = (expression);        \
        set_lock(held_before);                     \
        outcome;                                   \
    })

/* `with nogil` */

static inline PyThreadState *detach_unlocked(void) {
    uintptr_t was_held = set_lock(0);
    return (PyThreadState *)((uintptr_t)PyEval_SaveThread() | was_held);
}

static inline void attach_again(PyThreadState *state) {
    PyEval_RestoreThread((PyThreadState *)((uintptr_t)state & ~(uintptr_t)1));
    set_lock((uintptr_t)state & 1);
}

/* Calls. Those that can neither block nor run Python code keep the lock. */

static inline int starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline int is_container_type(PyTypeObject *type) {
    const unsigned long kinds = Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS
        | Py_TPFLAGS_DICT_SUBCLASS | Py_TPFLAGS_BYTES_SUBCLASS | Py_TPFLAGS_UNICODE_SUBCLASS
        | Py_TPFLAGS_LONG_SUBCLASS;
    return (type->tp_flags & kinds) || type == &PySet_Type || type == &PyFrozenSet_Type
        || !strcmp(type->tp_name, "collections.deque") || !strcmp(type->tp_name, "_struct.Struct");
}

static inline int is_our_type(PyTypeObject *type) { return starts_with(type->tp_name, "rpcfast."); }

#define CYTHON_FUNCTION __PYX_TYPE_MODULE_PREFIX "cython_function_or_method"

static int keeps_lock(PyObject *callable) {
    if (PyMethod_Check(callable)) callable = PyMethod_GET_FUNCTION(callable);
    if (PyFunction_Check(callable)) return 0;
    if (Py_IS_TYPE(callable, &PyMethodDescr_Type))
        return is_container_type(PyDescr_TYPE(callable)) || is_our_type(PyDescr_TYPE(callable));
    if (PyType_Check(callable)) {
        PyTypeObject *type = (PyTypeObject *)callable;
        return (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE)
            || type->tp_init == ((PyTypeObject *)PyExc_BaseException)->tp_init;
    }
    if (PyWeakref_CheckRefExact(callable)) return 1;
    if (!PyCFunction_Check(callable) && strcmp(Py_TYPE(callable)->tp_name, CYTHON_FUNCTION))
        return 0;
    PyCFunctionObject *function = (PyCFunctionObject *)callable;
    if (!function->m_module || !PyUnicode_CheckExact(function->m_module))
        return function->m_self && is_container_type(Py_TYPE(function->m_self));
    const char *module = PyUnicode_DATA(function->m_module);
    return starts_with(module, "rpcfast.") || !strcmp(module, "builtins")
        || !strcmp(module, "_thread");
}

static int method_keeps_lock(PyObject *self, PyObject *name) {
    PyObject *method = _PyType_LookupRef(Py_TYPE(self), name);
    int keeps = method && keeps_lock(method);
    Py_XDECREF(method);
    return keeps;
}

/* Cython lends a callee the fields of our objects, which another thread may now assign to. */
__attribute__((unused))
static PyObject *call_vector(PyObject *target, PyObject *const *args, size_t count,
                             PyObject *names, int is_method) {
    vectorcallfunc call = is_method ? PyObject_VectorcallMethod : PyObject_Vectorcall;
    if (!lock_is_held() || (is_method ? method_keeps_lock(args[0], target) : keeps_lock(target)))
        return call(target, args, count, names);
    Py_ssize_t total = PyVectorcall_NARGS(count) + (names ? PyTuple_GET_SIZE(names) : 0);
    Py_INCREF(target);
    for (Py_ssize_t i = 0; i < total; i++) Py_INCREF(args[i]);
    switch_lock(0);
    PyObject *result = call(target, args, count, names);
    for (Py_ssize_t i = 0; i < total; i++) Py_DECREF(args[i]);
    Py_DECREF(target);
    set_lock(1);
    return result;
}

__attribute__((unused))
static PyObject *call_tuple(PyObject *callable, PyObject *args, PyObject *keywords) {
    if (!lock_is_held() || keeps_lock(callable)) return PyObject_Call(callable, args, keywords);
    Py_INCREF(callable);
    Py_INCREF(args);
    Py_XINCREF(keywords);
    switch_lock(0);
    PyObject *result = PyObject_Call(callable, args, keywords);
    Py_XDECREF(keywords);
    Py_DECREF(args);
    Py_DECREF(callable);
    set_lock(1);
    return result;
}

#define CALL(callable, args, count) call_vector(callable, args, count, NULL, 0)
#define CALL_METHOD(name, args, count) call_vector(name, args, count, NULL, 1)
#define CALL_WITH_NAMES(callable, args, count, names) call_vector(callable, args, count, names, 0)
#define CALL_METHOD_WITH_NAMES(name, args, count, names) call_vector(name, args, count, names, 1)
#define CALL_WITH_DICT(callable, args, count, keywords) \
    UNLOCKED(PyObject_VectorcallDict(callable, args, count, keywords))
#define CALL_WITH_NONE(callable) call_vector(callable, NULL, 0, NULL, 0)
#define CALL_WITH_ONE(callable, arg) call_vector(callable, (PyObject *[]){arg}, 1, NULL, 0)

/* For `getattr` and `repr`, which an object may answer with any code. */
#define ASK(function, subject, ...)                              \
    ({                                                           \
        PyObject *asked = Py_NewRef(subject);                    \
        int held_before = set_lock(0);                           \
        __auto_type outcome = function(asked, ##__VA_ARGS__);    \
        Py_DECREF(asked);                                        \
        set_lock(held_before);                                   \
        outcome;                                                 \
    })

/* Only a metaclass, such as ABCMeta, answers with code. */
#define IS_INSTANCE(subject, kind) \
    (PyType_CheckExact(kind) ? PyObject_IsInstance(subject, kind) : ASK(PyObject_IsInstance, subject, kind))

/* `await` and `yield from` take the first step of the other at once. */
#define DELEGATE(function, ...) UNLOCKED(function(__VA_ARGS__))

/* Finalizers */

enum { DEEPEST_SEARCH = 32 };

/* Whether giving up this reference may run a finalizer. Our own types see to their fields. */
static int may_finalize(PyObject *object, void *depth) {
    PyTypeObject *type = Py_TYPE(object);
    /* What is being freed may hold it twice. */
    if (Py_REFCNT(object) > 1) return type->tp_finalize && !is_our_type(type);
    if (!(type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE)) return 1;
    if (PyExceptionInstance_Check(object) || PyTraceBack_Check(object)) return 1;  /* frames */
    Py_ssize_t weakrefs = type->tp_weaklistoffset;  /* any of which may have a callback */
    if (weakrefs > 0 && *(PyObject **)((char *)object + weakrefs)) return 1;
    if (is_our_type(type)) return 0;
    if (type->tp_finalize || (uintptr_t)depth > DEEPEST_SEARCH) return 1;
    if (!PyObject_IS_GC(object)) return strchr(type->tp_name, '.') != NULL;  /* not a builtin */
    return type->tp_traverse(object, may_finalize, (char *)depth + 1);
}

__attribute__((noinline)) static void release_reference(PyObject *object) {
    int unlocks = Py_REFCNT(object) == 1 && lock_is_held() && may_finalize(object, NULL);
    if (unlocks) switch_lock(0);
    Py_DECREF(object);
    if (unlocks) set_lock(1);
}

#define RELEASE(object) release_reference((PyObject *)(object))
#define RELEASE_IF_ANY(object) ({ PyObject *given = (PyObject *)(object); if (given) release_reference(given); })
#define REPLACE(place, value) ({ PyObject *old = (PyObject *)(place); place = value; RELEASE_IF_ANY(old); })
/* At the end of an `except` block, the thread lets go of the error that it was handling. */
#define END_HANDLING(type, value, traceback)                                      \
    ({                                                                            \
        PyObject *handled = Py_XNewRef(PyThreadState_Get()->exc_info->exc_value); \
        __Pyx_ExceptionReset(type, value, traceback);                             \
        RELEASE_IF_ANY(handled);                                                  \
    })
#define CLEAR(place) REPLACE(place, NULL)
