/* ONNX's conformance cases for BatchNormalization, read from Debian's libonnx-testdata. */
#include "support.h"

#include <stdio.h>
#include <unistd.h>

#define DATA "/usr/share/libonnx-testdata/data/"

/* Field numbers in onnx.proto. */
enum { MODEL_GRAPH = 7, GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, NODE_ATTRIBUTE = 5 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_FLOAT = 2, TENSOR_DIMS = 1, TENSOR_RAW_DATA = 9 };
enum { FILE_BYTES = 4096, FLOATS = FILE_BYTES / 4 };

/* A protobuf message, or the bytes of one field; `at` is NULL for a field that is not there. */
typedef struct bytes {
    const unsigned char *at, *end;
} bytes;

static uint64_t take_varint(bytes *from) {
    uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
        value |= (uint64_t)(*from->at & 0x7f) << shift;
        if (*from->at++ < 0x80) return value;
    }
}

static bytes field(bytes message, unsigned number, size_t occurrence) {
    while (message.at < message.end) {
        uint64_t key = take_varint(&message), length = (key & 7) == 5 ? 4 : 0;
        if ((key & 7) == 2) length = take_varint(&message);
        bytes value = {message.at, message.at + length};
        if ((key & 7) == 0) take_varint(&message);
        message.at += length;
        if (key >> 3 == number && occurrence-- == 0) return value;
    }
    return (bytes){0};
}

static bytes read_file(const char *folder, const char *name, unsigned char *buffer) {
    char path[256];
    snprintf(path, sizeof path, DATA "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    REQUIRE(file, "cannot open %s", path);
    size_t size = fread(buffer, 1, FILE_BYTES, file);
    fclose(file);
    return (bytes){buffer, buffer + size};
}

typedef struct array {
    bnorm_shape shape;
    size_t count;
    float values[FLOATS];
} array;

static array parse_array(bytes message) {
    array a = {.shape = {BNORM_F32, 1, 1, 1}};
    bytes dim, raw = field(message, TENSOR_RAW_DATA, 0);
    for (size_t i = 0; (dim = field(message, TENSOR_DIMS, i)).at; i++)
        *(i == 0   ? &a.shape.outer
          : i == 1 ? &a.shape.channels
                   : &a.shape.inner) *= take_varint(&dim);
    a.count = a.shape.outer * a.shape.channels * a.shape.inner;
    REQUIRE(raw.at && (size_t)(raw.end - raw.at) == a.count * sizeof(float), "not an f32 tensor");
    memcpy(a.values, raw.at, a.count * sizeof(float));
    return a;
}

static array read_array(const char *folder, const char *kind, size_t index) {
    unsigned char buffer[FILE_BYTES];
    char name[64];
    snprintf(name, sizeof name, "test_data_set_0/%s_%zu.pb", kind, index);
    return parse_array(read_file(folder, name, buffer));
}

static double attribute(bytes graph, const char *name, float otherwise) {
    bytes node = field(graph, GRAPH_NODE, 0), entry;
    for (size_t i = 0; (entry = field(node, NODE_ATTRIBUTE, i)).at; i++) {
        if (!strncmp((const char *)field(entry, ATTRIBUTE_NAME, 0).at, name, strlen(name)))
            memcpy(&otherwise, field(entry, ATTRIBUTE_FLOAT, 0).at, sizeof otherwise);
    }
    return otherwise;
}

static void require_output(const char *folder, size_t index, const array *actual) {
    array expected = read_array(folder, "output", index);
    cr_assert_eq(actual->count, expected.count);
    for (size_t i = 0; i < expected.count; i++)
        REQUIRE_NEAR(actual->values[i], expected.values[i], 2e-6 * (1 + fabsf(expected.values[i])));
}

static void require_case(const char *folder, bool training) {
    if (access(DATA, R_OK) != 0) cr_skip_test("libonnx-testdata is not installed");
    unsigned char buffer[FILE_BYTES];
    bytes graph = field(read_file(folder, "model.onnx", buffer), MODEL_GRAPH, 0);
    FOR_EACH_ISA(isa) {
        array x = read_array(folder, "input", 0), y = {.count = x.count}, inputs[4];
        for (size_t i = 0; i < 4; i++) {
            bytes stored = field(graph, GRAPH_INITIALIZER, i);
            inputs[i] = stored.at ? parse_array(stored) : read_array(folder, "input", i + 1);
        }
        bnorm_layer layer = {x.shape.channels, inputs[0].values, inputs[1].values,
                             inputs[2].values, inputs[3].values, .convention = BNORM_ONNX};
        layer.eps = attribute(graph, "epsilon", 1e-5F);
        layer.momentum = attribute(graph, "momentum", 0.9F);
        bnorm_forward_args args = {.shape = x.shape, .x = x.values, .y = y.values};
        bnorm_context context = {.isa = isa};
        REQUIRE_OK(training ? bnorm_forward_train(&layer, &args, &context)
                            : bnorm_forward_eval(&layer, &args, &context));
        require_output(folder, 0, &y);
        for (size_t i = 1; training && i <= 2; i++) require_output(folder, i, &inputs[i + 1]);
    }
}

Test(onnx, eval) {
    require_case("node/test_batchnorm_example", false);
    require_case("node/test_batchnorm_epsilon", false);
}

Test(onnx, training) {
    require_case("node/test_batchnorm_example_training_mode", true);
    require_case("node/test_batchnorm_epsilon_training_mode", true);
}

Test(onnx, converted_from_pytorch) {
    require_case("pytorch-converted/test_BatchNorm1d_3d_input_eval", false);
    require_case("pytorch-converted/test_BatchNorm2d_eval", false);
    require_case("pytorch-converted/test_BatchNorm2d_momentum_eval", false);
    require_case("pytorch-converted/test_BatchNorm3d_eval", false);
    require_case("pytorch-converted/test_BatchNorm3d_momentum_eval", false);
}
