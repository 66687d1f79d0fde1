/* Finds the memory of a NumPy array or a PyTorch tensor, without either's headers. */
#include "binding.h"
#include "dlpack.h"

static framework numpy;

static struct {
    framework hooks;
    PyObject *tensor_type, *parameter_type, *to_dlpack;
    PyObject *untyped_storage, *storage_offset, *is_neg, *storage_nbytes;
    PyObject *increment_version, *get_num_threads;
    dlpack_describe describe; /* faster than to_dlpack, but new */
    /* The OpenMP runtime that PyTorch has loaded. GNU's, LLVM's and Intel's all have these. */
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void), (*team_size)(void);
} torch;

size_t dtype_size(int dtype) {
    static const size_t sizes[] = {4, 8, 2, 2, 8, 1};
    return sizes[dtype];
}

const char *dtype_name(int dtype) {
    static const char *const names[] = {"float32",  "float64", "float16",
                                        "bfloat16", "int64",   "of another dtype"};
    return names[dtype];
}

/* ---- NumPy ----------------------------------------------------------------------------------- */

static int buffer_dtype(const char *format) {
    if (*format == '=') format++; /* how NumPy marks an unaligned array */
    if (strcmp(format, "f") == 0) return BNORM_F32;
    if (strcmp(format, "d") == 0) return BNORM_F64;
    return strcmp(format, "e") == 0 ? BNORM_F16 : DTYPE_OTHER;
}

static PyObject *view_buffer(array *view, const char *name, access_mode mode) {
    PyObject *memory = PyMemoryView_FromObject(view->object);
    if (!memory) return NULL;
    const Py_buffer *buffer = PyMemoryView_GET_BUFFER(memory);
    if (buffer->suboffsets || (buffer->readonly && mode != READ)) {
        PyErr_Format(error_class, "%s is %s", name, buffer->suboffsets ? "indirect" : "read-only");
        Py_DECREF(memory);
        return NULL;
    }
    view->owner = &numpy;
    view->data = buffer->buf;
    view->dtype = buffer_dtype(buffer->format);
    view->rank = buffer->ndim;
    for (int i = 0; i < view->rank; i++) {
        view->shape[i] = buffer->shape[i];
        view->strides[i] = buffer->strides[i];
    }
    return memory;
}

/* ---- PyTorch --------------------------------------------------------------------------------- */

/* function(object) as an integer. -1 on failure, and at once after an earlier one. */
static int64_t ask(PyObject *function, PyObject *object) {
    PyObject *answer = PyErr_Occurred() ? NULL : PyObject_Vectorcall(function, &object, 1, NULL);
    int64_t value = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return value;
}

static int tensor_dtype(const dlpack_tensor *tensor) {
    int bits = tensor->type_bits;
    if (tensor->type_code == DLPACK_FLOAT && bits >= 16)
        return bits == 16 ? BNORM_F16 : bits == 32 ? BNORM_F32 : BNORM_F64;
    if (tensor->type_code == DLPACK_BFLOAT) return BNORM_BF16;
    return tensor->type_code == DLPACK_INT && bits == 64 ? DTYPE_I64 : DTYPE_OTHER;
}

static bool read_dlpack(array *view, const dlpack_tensor *tensor) {
    if (!tensor || tensor->device_type != DLPACK_CPU || tensor->rank > MAX_RANK) return false;
    view->owner = &torch.hooks;
    view->data = tensor->data ? tensor->data + tensor->byte_offset : NULL;
    view->dtype = tensor_dtype(tensor);
    view->rank = tensor->rank;
    for (int i = 0; i < view->rank; i++) {
        view->shape[i] = tensor->shape[i];
        /* Unsigned: the stride of an axis of length 1 can be anything. */
        view->strides[i] = (int64_t)((uint64_t)tensor->strides[i] * dtype_size(view->dtype));
    }
    return true;
}

static bool describe_tensor(array *view) {
    if (torch.describe) {
        dlpack_tensor tensor;
        return torch.describe(view->object, &tensor) == 0 && read_dlpack(view, &tensor);
    }
    PyObject *capsule = PyObject_CallOneArg(torch.to_dlpack, view->object);
    bool described = capsule && read_dlpack(view, PyCapsule_GetPointer(capsule, "dltensor"));
    Py_XDECREF(capsule);
    return described;
}

/* Bytes from the first element to the end of the last. A double cannot overflow, and is exact for
 * any size that fits in memory. */
static double span(const array *view) {
    double bytes = (double)dtype_size(view->dtype);
    for (int i = 0; i < view->rank; i++) {
        if (view->shape[i] == 0) return 0;
        if (view->shape[i] > 1 && view->strides[i] < 0) return INFINITY;
        bytes += (double)(view->shape[i] - 1) * (double)view->strides[i];
    }
    return bytes;
}

/* Subclasses, other devices, sparse layouts and lazy values are for PyTorch's dispatcher. */
static PyObject *refuse_opaque(const char *name) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    return PyErr_Format(opaque_class, "%s must be a plain, strided tensor in CPU memory", name);
}

static PyObject *view_tensor(array *view, const char *name, access_mode mode) {
    PyObject *tensor = view->object, *type = (PyObject *)Py_TYPE(tensor);
    if (type != torch.tensor_type && type != torch.parameter_type) return refuse_opaque(name);
    if (!describe_tensor(view)) return refuse_opaque(name);
    double bytes = span(view);
    if (bytes == 0 || (mode == FRESH && view->data)) return Py_NewRef(tensor);

    /* A storage can be shrunk or freed under its tensors, as sharded training does. */
    PyObject *storage = PyObject_Vectorcall(torch.untyped_storage, &tensor, 1, NULL);
    int64_t available = ask(torch.storage_nbytes, storage);
    double skipped = (double)ask(torch.storage_offset, tensor) * (double)dtype_size(view->dtype);
    bool readable = ask(torch.is_neg, tensor) == 0;
    if (readable && skipped + bytes > (double)available)
        PyErr_Format(error_class, "%s is larger than its storage, which was resized", name);
    else if (!readable || (double)(uintptr_t)view->data <= skipped) /* the storage is NULL */
        refuse_opaque(name);
    else
        return storage;
    Py_XDECREF(storage);
    return NULL;
}

PyObject *array_view(array *view, PyObject *object, const char *name, access_mode mode) {
    view->object = object;
    return (PyObject_CheckBuffer(object) ? view_buffer : view_tensor)(view, name, mode);
}

bool array_mark_written(const framework *owner, PyObject *const *objects, int count) {
    if (owner != &torch.hooks || count == 0) return true;
    PyObject *tensors = PyTuple_New(count);
    if (!tensors) return false;
    for (int i = 0; i < count; i++) PyTuple_SET_ITEM(tensors, i, Py_NewRef(objects[i]));
    PyObject *none = PyObject_CallOneArg(torch.increment_version, tensors);
    Py_DECREF(tensors);
    Py_XDECREF(none);
    return none != NULL;
}

/* ---- PyTorch's threads ----------------------------------------------------------------------- */

typedef struct job {
    void (*task)(void *arg, size_t index);
    void *arg;
    size_t count;
} job;

/* A fixed share, so that a thread meets the same data, in its own cache, in every pass. */
static void run_share(void *data) {
    const job *work = data;
    size_t me = (size_t)torch.thread_number(), team = (size_t)torch.team_size();
    for (size_t i = work->count * me / team; i < work->count * (me + 1) / team; i++)
        work->task(work->arg, i);
}

/* Always the whole team: GNU's runtime ends the threads that a smaller one leaves out. */
static void parallel_for(void *pool, void (*task)(void *, size_t), void *arg, size_t count) {
    const bnorm_context *context = pool;
    torch.parallel(run_share, &(job){task, arg, count}, (unsigned)context->threads, 0);
}

bool array_lend_threads(const array *view, bnorm_context *context) {
    if (view->owner != &torch.hooks || !torch.parallel) return true;
    PyObject *threads = PyObject_CallNoArgs(torch.get_num_threads);
    if (!threads) return false;
    context->threads = PyLong_AsSize_t(threads);
    context->parallel_for = parallel_for;
    context->pool = context;
    Py_DECREF(threads);
    return !PyErr_Occurred();
}

/* ---- What the Python side hands over, once --------------------------------------------------- */

static PyObject *attach_numpy(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OO", &numpy.empty, &numpy.assign)) return NULL;
    Py_INCREF(args); /* for good */
    Py_RETURN_NONE;
}

static PyObject *attach_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *exchange;
    unsigned long long openmp[3];
    if (!PyArg_ParseTuple(
            args, "(OO)(OO)(OO)(OOOO)OO(KKK)", &torch.hooks.empty, &torch.hooks.assign,
            &torch.tensor_type, &torch.parameter_type, &torch.to_dlpack, &exchange,
            &torch.untyped_storage, &torch.storage_offset, &torch.is_neg, &torch.storage_nbytes,
            &torch.increment_version, &torch.get_num_threads, &openmp[0], &openmp[1], &openmp[2]))
        return NULL;
    Py_INCREF(args); /* for good */
    torch.describe = NULL;
    if (PyCapsule_IsValid(exchange, "dlpack_exchange_api")) {
        const dlpack_exchange *api = PyCapsule_GetPointer(exchange, "dlpack_exchange_api");
        if (api->major == DLPACK_MAJOR) torch.describe = api->describe;
    }
    /* NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives addresses as integers */
    torch.parallel = (void (*)(void (*)(void *), void *, unsigned, unsigned))(uintptr_t)openmp[0];
    torch.thread_number = (int (*)(void))(uintptr_t)openmp[1];
    torch.team_size = (int (*)(void))(uintptr_t)openmp[2];
    /* NOLINTEND(performance-no-int-to-ptr) */
    Py_RETURN_NONE;
}

PyMethodDef array_methods[] = {{"attach_numpy", attach_numpy, METH_VARARGS, NULL},
                               {"attach_torch", attach_torch, METH_VARARGS, NULL},
                               {0}};
