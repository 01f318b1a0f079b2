/* What the host of an exported library does on any device: it reads and checks the arguments. */

#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

typedef long long integer;

#define PRIVATE __attribute__((visibility("hidden")))
#define PACKED(symbol) int symbol(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result)
#define TRY(call) if (call) goto failed
#define TENSOR(address) {.type_index = kTVMFFIDLTensorPtr, .v_ptr = &(DLTensor){.data = address}}
#define INTEGER(value) {.type_index = kTVMFFIInt, .v_int64 = value}
#define FLOAT(value) {.type_index = kTVMFFIFloat, .v_float64 = value}

/* Index arithmetic rounds down, and division by zero gives zero. */
static integer quotient(integer x, integer d) { return d ? x / d - (x % d && (x < 0) != (d < 0)) : 0; }
static integer residue(integer x, integer d) { return d ? x - quotient(x, d) * d : 0; }
static integer least(integer a, integer b) { return a < b ? a : b; }
static integer greatest(integer a, integer b) { return a > b ? a : b; }

/* Raises an error of tvm-ffi's, and returns the status that says so. */
__attribute__((format(printf, 2, 3))) static int fail(const char *kind, const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    const char *parts[] = {NAME ": ", message};
    TVMFFIErrorSetRaisedFromCStrParts(kind, parts, 2);
    return -1;
}

static int give_text(const char *text, TVMFFIAny *result) {
    return TVMFFIStringFromByteArray(&(TVMFFIByteArray){text, strlen(text)}, result);
}

struct tensor {
    const char *name;
    const DLTensor *given;
    char *start, *end;
};

static const char *dtype_name(DLDataType dtype, char text[32]) {
    static const char *kinds[] = {[kDLInt] = "int", "uint", "float", "handle", "bfloat", "complex"};
    if (dtype.code == kDLBool) return "bool";
    if (dtype.code > kDLBool) snprintf(text, 32, "DLPack's type %d", dtype.code);
    else snprintf(text, 32, "%s%d", kinds[dtype.code], dtype.bits);
    return text;
}

/* Takes an argument of the right kind, rank and dtype. `device` is that of those before it. */
static int take_tensor(const TVMFFIAny *arg, const char *name, int rank, DLDataType dtype,
                       int *device, struct tensor *taken) {
    const DLTensor *x = arg->v_ptr;
    char wanted[32], got[32];
    if (arg->type_index == kTVMFFITensor) x = (const DLTensor *)(arg->v_obj + 1);
    else if (arg->type_index != kTVMFFIDLTensorPtr) return fail("TypeError", "%s must be a tensor.", name);
    if (x->ndim != rank) return fail("ValueError", "%s must have rank %d, not %d.", name, rank, x->ndim);
    if (memcmp(&x->dtype, &dtype, sizeof dtype))
        return fail("TypeError", "%s must have dtype %s, not %s.", name, dtype_name(dtype, wanted),
                    dtype_name(x->dtype, got));
    int is_pinned = DEVICE_TYPE == kDLCPU && x->device.device_type == kDLCUDAHost;
    if (x->device.device_type != DEVICE_TYPE && !is_pinned)
        return fail("ValueError", "%s must be on %s.", name,
                    DEVICE_TYPE == kDLCPU ? "the CPU" : "a CUDA device");
    if (DEVICE_TYPE != kDLCPU && *device >= 0 && x->device.device_id != *device)
        return fail("ValueError", "%s must be on device %d with the others, not on device %d.", name,
                    *device, x->device.device_id);
    *device = x->device.device_id;
    *taken = (struct tensor){name, x, (char *)x->data + x->byte_offset};
    return 0;
}

static int take_integer(const TVMFFIAny *arg, const char *name, integer low, integer high,
                        integer *taken) {
    if (arg->type_index != kTVMFFIInt && arg->type_index != kTVMFFIBool)
        return fail("TypeError", "%s must be an integer.", name);
    *taken = arg->v_int64;
    if (*taken >= low && *taken <= high) return 0;
    return fail("ValueError", "%s must be from %lld to %lld, not %lld.", name, low, high, *taken);
}

static int take_float(const TVMFFIAny *arg, const char *name, double *taken) {
    if (arg->type_index == kTVMFFIFloat) *taken = arg->v_float64;
    else if (arg->type_index == kTVMFFIInt || arg->type_index == kTVMFFIBool) *taken = arg->v_int64;
    else return fail("TypeError", "%s must be a number.", name);
    return 0;
}

/* Checks how a tensor lies in memory, and finds where it ends. */
static int check_layout(struct tensor *x, const integer *shape, const integer *strides, int alignment) {
    const DLTensor *given = x->given;
    integer elements = 1, packed = 1, last = 0;
    for (int axis = 0; axis < given->ndim; elements *= shape[axis++])
        if (given->shape[axis] != shape[axis])
            return fail("ValueError", "%s must have size %lld in axis %d, not %lld.", x->name,
                        shape[axis], axis, (integer)given->shape[axis]);
    x->end = x->start;
    if (!elements) return 0;
    for (int axis = given->ndim - 1; axis >= 0; packed *= shape[axis--]) {
        integer stride = given->strides ? given->strides[axis] : packed;
        if (shape[axis] > 1 && stride != strides[axis])
            return fail("ValueError", "%s must have stride %lld in axis %d, not %lld.", x->name,
                        strides[axis], axis, stride);
        last += (shape[axis] - 1) * stride;
    }
    if (!given->data) return fail("ValueError", "%s has no data.", x->name);
    if ((uintptr_t)x->start % alignment)
        return fail("ValueError", "%s must start at a multiple of %d bytes.", x->name, alignment);
    x->end += (last + 1) * (given->dtype.bits / 8);
    return 0;
}

static int check_apart(const struct tensor *written, const struct tensor *other) {
    if (greatest((intptr_t)written->start, (intptr_t)other->start) >=
        least((intptr_t)written->end, (intptr_t)other->end))
        return 0;
    return fail("ValueError", "%s is written, so it must not share memory with %s.", written->name,
                other->name);
}
