/* The module `_kernels`: checks arguments, makes room for results, and runs the kernels without the GIL.
 *
 * `_kernels.pyi` describes each function. Whatever comes as `bytes` has its bounds checked here. An address is trusted:
 * the stable ABI of Python 3.10 has no buffer protocol. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#include "kernels.h"

/* They keep every product of a length and a stride, and every count of pixels, far from overflowing. */
enum { MAX_LENGTH = 1 << 16, MAX_PIXELS = 1 << 28 };
static const double MAX_FACTOR = 1e6;

bool use_avx2 = false;

#define WITHOUT_GIL(statement)                     \
    do {                                           \
        PyThreadState *thread = PyEval_SaveThread(); \
        statement;                                 \
        PyEval_RestoreThread(thread);              \
    } while (0)

static bool require(bool condition, const char *message) {
    if (!condition) {
        PyErr_SetString(PyExc_ValueError, message);
    }
    return condition;
}

static bool check_size(int width, int height) {
    bool has_lengths = width > 0 && width <= MAX_LENGTH && height > 0 && height <= MAX_LENGTH;
    return require(has_lengths && (int64_t)width * height <= MAX_PIXELS, "the image is empty or too large");
}

static bool check_bands(int bands) { return require(bands == 1 || bands == 3, "an image has 1 or 3 bands"); }

/* Returns the place `offset` bytes into `memory`, which is `bytes` or an address. `length` bytes are to be read. */
static uint8_t *find_memory(PyObject *memory, Py_ssize_t offset, int64_t length) {
    if (!PyBytes_Check(memory)) {
        uint8_t *address = PyLong_AsVoidPtr(memory);
        if (PyErr_Occurred() || !require(address && offset >= 0, "the address is not valid")) {
            return NULL;
        }
        return address + offset;
    }
    Py_ssize_t size = PyBytes_Size(memory);
    if (!require(offset >= 0 && offset <= size && length <= size - offset, "the pixels lie outside their bytes")) {
        return NULL;
    }
    return (uint8_t *)PyBytes_AsString(memory) + offset;
}

static int parse_pixels(PyObject *object, Pixels *pixels) {
    PyObject *data;
    Py_ssize_t offset;
    int stride;
    if (!require(PyTuple_Check(object), "pixels are a tuple") ||
        !PyArg_ParseTuple(object, "Sniii", &data, &offset, &pixels->width, &pixels->height, &stride) ||
        !check_size(pixels->width, pixels->height) ||
        !require(stride >= 0 && stride % 4 == 0 && offset % 4 == 0, "the pixels are not aligned")) {
        return 0;
    }
    pixels->stride = stride;
    pixels->first = find_memory(data, offset, (int64_t)stride * (pixels->height - 1) + 4 * pixels->width);
    return pixels->first != NULL;
}

static int parse_byte_image(PyObject *object, ByteImage *image) {
    PyObject *memory;
    Py_ssize_t offset;
    int band_stride, row_stride, column_stride;
    if (!require(PyTuple_Check(object), "an image of bytes is a tuple") ||
        !PyArg_ParseTuple(object, "On(iii)(iii)", &memory, &offset, &image->bands, &image->height, &image->width,
                          &band_stride, &row_stride, &column_stride) ||
        !check_size(image->width, image->height) || !check_bands(image->bands) ||
        !require(band_stride >= 0 && row_stride >= 0 && column_stride >= 0, "a stride is negative")) {
        return 0;
    }
    image->band_stride = band_stride;
    image->row_stride = row_stride;
    image->column_stride = column_stride;
    int64_t last = (int64_t)band_stride * (image->bands - 1) + (int64_t)row_stride * (image->height - 1) +
                   (int64_t)column_stride * (image->width - 1);
    image->first = find_memory(memory, offset, last + 1);
    return image->first != NULL;
}

static int parse_axis(PyObject *object, Axis *axis) {
    return require(PyTuple_Check(object), "an axis is a tuple") &&
           PyArg_ParseTuple(object, "iiii", &axis->source_length, &axis->out_length, &axis->start, &axis->stop) &&
           check_size(axis->source_length, 1) && check_size(axis->out_length, 1) &&
           require(0 <= axis->start && axis->start < axis->stop && axis->stop <= axis->out_length,
                   "the wanted part lies outside the result");
}

static int parse_address(PyObject *object, void **address) {
    *address = PyLong_AsVoidPtr(object);
    return !PyErr_Occurred() && require(*address != NULL, "the address is not valid");
}

static bool check_filter(int filter) { return require(filter >= LANCZOS && filter <= HAMMING, "no such filter"); }

/* Returns new `bytes`, and makes `out` describe them. */
static PyObject *new_pixels(int width, int height, Pixels *out) {
    if (!check_size(width, height)) {
        return NULL;
    }
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)4 * width * height);
    if (data) {
        *out = (Pixels){(uint8_t *)PyBytes_AsString(data), width, height, 4 * (ptrdiff_t)width};
    }
    return data;
}

/* Ends a function that returns an image: `call` is to fill `out`. */
#define RETURN_PIXELS(width, height, call)              \
    Pixels out;                                         \
    PyObject *result = new_pixels(width, height, &out); \
    if (result) {                                       \
        WITHOUT_GIL(call);                              \
    }                                                   \
    return result

static PyObject *py_set_avx2(PyObject *module, PyObject *args) {
    int wanted;
    if (!PyArg_ParseTuple(args, "p", &wanted)) {
        return NULL;
    }
#if HAS_AVX2_CODE
    use_avx2 = wanted && __builtin_cpu_supports("avx2");
#endif
    return PyBool_FromLong(use_avx2);
}

static PyObject *py_flip(PyObject *module, PyObject *args) {
    Pixels source;
    int left_right, top_bottom;
    if (!PyArg_ParseTuple(args, "O&pp", parse_pixels, &source, &left_right, &top_bottom)) {
        return NULL;
    }
    RETURN_PIXELS(source.width, source.height, flip(source, left_right, top_bottom, out));
}

static PyObject *py_unpack(PyObject *module, PyObject *args) {
    ByteImage source;
    if (!PyArg_ParseTuple(args, "O&", parse_byte_image, &source) ||
        !require(source.column_stride == source.bands && source.band_stride == 1, "the bytes are not packed")) {
        return NULL;
    }
    RETURN_PIXELS(source.width, source.height, unpack(source.first, source.row_stride, source.bands, out));
}

static PyObject *py_pack(PyObject *module, PyObject *args) {
    Pixels source;
    int bands;
    if (!PyArg_ParseTuple(args, "O&i", parse_pixels, &source, &bands) || !check_bands(bands)) {
        return NULL;
    }
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bands * source.width * source.height);
    if (result) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(result);
        WITHOUT_GIL(pack(source, bands, out));
    }
    return result;
}

static PyObject *py_source_span(PyObject *module, PyObject *args) {
    Axis axis;
    int filter, start, stop;
    if (!PyArg_ParseTuple(args, "O&i", parse_axis, &axis, &filter) || !check_filter(filter)) {
        return NULL;
    }
    find_source_span(axis, filter, &start, &stop);
    return Py_BuildValue("ii", start, stop);
}

static bool check_span(Axis axis, int filter, int length) {
    int start, stop;
    find_source_span(axis, filter, &start, &stop);
    return require(stop - start == length, "the source is not the span that the result depends on");
}

static PyObject *py_resample(PyObject *module, PyObject *args) {
    Pixels source, out;
    Axis x, y;
    int filter, vertical_first;
    if (!PyArg_ParseTuple(args, "O&O&O&ip", parse_pixels, &source, parse_axis, &x, parse_axis, &y, &filter,
                          &vertical_first) ||
        !check_filter(filter) || !check_span(x, filter, source.width) || !check_span(y, filter, source.height)) {
        return NULL;
    }
    PyObject *result = new_pixels(x.stop - x.start, y.stop - y.start, &out);
    if (!result) {
        return NULL;
    }
    bool is_done;
    WITHOUT_GIL(is_done = resample(source, x, y, filter, vertical_first, out));
    if (!is_done) {
        Py_DECREF(result);
        return PyErr_NoMemory();
    }
    return result;
}

static PyObject *py_to_grey(PyObject *module, PyObject *args) {
    Pixels source;
    if (!PyArg_ParseTuple(args, "O&", parse_pixels, &source)) {
        return NULL;
    }
    RETURN_PIXELS(source.width, source.height, to_grey(source, out));
}

static PyObject *py_look_up(PyObject *module, PyObject *args) {
    Pixels source;
    const uint8_t *tables;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "O&y#", parse_pixels, &source, &tables, &length) ||
        !require(length == 3 * 256, "the tables must have 768 levels")) {
        return NULL;
    }
    RETURN_PIXELS(source.width, source.height, look_up(source, tables, out));
}

static PyObject *py_blend(PyObject *module, PyObject *args) {
    Pixels from, to;
    double share;
    if (!PyArg_ParseTuple(args, "O&O&d", parse_pixels, &from, parse_pixels, &to, &share) ||
        !require(from.width == to.width && from.height == to.height, "the images differ in size") ||
        !require(fabs(share) <= MAX_FACTOR, "the share is too large")) {
        return NULL;
    }
    RETURN_PIXELS(from.width, from.height, blend(from, to, (float)share, out));
}

static PyObject *py_shift_hue(PyObject *module, PyObject *args) {
    Pixels source;
    unsigned char shift;
    if (!PyArg_ParseTuple(args, "O&b", parse_pixels, &source, &shift)) {
        return NULL;
    }
    RETURN_PIXELS(source.width, source.height, shift_hue(source, shift, out));
}

static PyObject *py_smooth(PyObject *module, PyObject *args) {
    Pixels source;
    if (!PyArg_ParseTuple(args, "O&", parse_pixels, &source)) {
        return NULL;
    }
    RETURN_PIXELS(source.width, source.height, smooth(source, out));
}

static PyObject *py_count_levels(PyObject *module, PyObject *args) {
    Pixels source;
    int bands;
    uint32_t counts[3 * 256] = {0};
    if (!PyArg_ParseTuple(args, "O&i", parse_pixels, &source, &bands) || !check_bands(bands)) {
        return NULL;
    }
    WITHOUT_GIL(count_levels(source, bands, counts));
    return PyBytes_FromStringAndSize((const char *)counts, (Py_ssize_t)sizeof(uint32_t) * 256 * bands);
}

static PyObject *py_affine(PyObject *module, PyObject *args) {
    Pixels source;
    double matrix[6];
    int width, height, filter;
    unsigned int fill;
    if (!PyArg_ParseTuple(args, "O&(ii)(dddddd)iI", parse_pixels, &source, &width, &height, &matrix[0], &matrix[1],
                          &matrix[2], &matrix[3], &matrix[4], &matrix[5], &filter, &fill) ||
        !require(filter == NEAREST || filter == BILINEAR || filter == BICUBIC, "no such filter")) {
        return NULL;
    }
    for (int i = 0; i < 6; i++) {
        if (!require(fabs(matrix[i]) <= MAX_FACTOR, "the matrix is too large")) {
            return NULL;
        }
    }
    RETURN_PIXELS(width, height, affine(source, matrix, filter, fill, out));
}

static bool check_tables(Py_ssize_t length, int bands) {
    return require(length == (Py_ssize_t)sizeof(float) * 256 * bands, "the tables must have 256 floats for each band");
}

static PyObject *py_to_floats(PyObject *module, PyObject *args) {
    ByteImage source;
    const float *tables;
    Py_ssize_t length;
    int channels_last;
    float *out;
    if (!PyArg_ParseTuple(args, "O&y#pO&", parse_byte_image, &source, &tables, &length, &channels_last, parse_address,
                          &out) ||
        !check_tables(length, source.bands)) {
        return NULL;
    }
    WITHOUT_GIL(to_floats(source, tables, channels_last, out));
    Py_RETURN_NONE;
}

static PyObject *py_stream_floats(PyObject *module, PyObject *args) {
    ByteImage source;
    const float *tables;
    Py_ssize_t length;
    float *out;
    if (!PyArg_ParseTuple(args, "O&y#O&", parse_byte_image, &source, &tables, &length, parse_address, &out) ||
        !check_tables(length, source.bands)) {
        return NULL;
    }
    WITHOUT_GIL(stream_floats(source, tables, out));
    Py_RETURN_NONE;
}

/* Checks that `indices` has `count` lists of the same length, none beyond `limit`. Returns that length, or 0. */
static int check_indices(const int32_t *indices, Py_ssize_t bytes, Py_ssize_t count, int limit) {
    Py_ssize_t length = bytes / (Py_ssize_t)sizeof(int32_t) / count;
    bool are_valid = length > 0 && length <= MAX_LENGTH;
    for (Py_ssize_t i = 0; i < length * count; i++) {
        are_valid &= indices[i] < limit;
    }
    return require(are_valid, "a row or a column lies outside the image") ? (int)length : 0;
}

static PyObject *py_gather_floats(PyObject *module, PyObject *args) {
    ByteImage source;
    const int64_t *offsets;
    const int32_t *rows, *columns;
    const uint8_t *fill;
    const float *tables;
    Py_ssize_t offset_bytes, row_bytes, column_bytes, fill_bytes, table_bytes;
    float *out;
    if (!PyArg_ParseTuple(args, "O&y#y#y#y#y#O&", parse_byte_image, &source, &offsets, &offset_bytes, &rows,
                          &row_bytes, &columns, &column_bytes, &fill, &fill_bytes, &tables, &table_bytes,
                          parse_address, &out) ||
        !check_tables(table_bytes, source.bands) || !require(fill_bytes == source.bands, "the fill lacks a band") ||
        !require(offset_bytes >= (Py_ssize_t)sizeof(int64_t), "there is no image")) {
        return NULL;
    }
    Py_ssize_t count = offset_bytes / (Py_ssize_t)sizeof(int64_t);
    int height = check_indices(rows, row_bytes, count, source.height);
    int width = check_indices(columns, column_bytes, count, source.width);
    if (!height || !width) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t i = 0; i < count; i++) {
        ByteImage image = source;
        image.first += offsets[i];
        gather_floats(image, rows + i * height, height, columns + i * width, width, fill, tables,
                      out + i * source.bands * height * width);
    }
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *py_first_words(PyObject *module, PyObject *args) {
    const uint32_t *seeds;
    Py_ssize_t seed_bytes;
    int word_count;
    if (!PyArg_ParseTuple(args, "y#i", &seeds, &seed_bytes, &word_count) ||
        !require(word_count >= 0 && word_count <= MAX_FIRST_WORDS, "too many words")) {
        return NULL;
    }
    Py_ssize_t seed_count = seed_bytes / (Py_ssize_t)sizeof(uint32_t);
    PyObject *result = PyBytes_FromStringAndSize(NULL, seed_count * word_count * (Py_ssize_t)sizeof(uint32_t));
    if (result) {
        uint32_t *out = (uint32_t *)PyBytes_AsString(result);
        WITHOUT_GIL(first_words(seeds, seed_count, word_count, out));
    }
    return result;
}

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(set_avx2),
    FUNCTION(flip),
    FUNCTION(unpack),
    FUNCTION(pack),
    FUNCTION(source_span),
    FUNCTION(resample),
    FUNCTION(to_grey),
    FUNCTION(look_up),
    FUNCTION(blend),
    FUNCTION(shift_hue),
    FUNCTION(smooth),
    FUNCTION(count_levels),
    FUNCTION(affine),
    FUNCTION(to_floats),
    FUNCTION(stream_floats),
    FUNCTION(gather_floats),
    FUNCTION(first_words),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
#if HAS_AVX2_CODE
    use_avx2 = __builtin_cpu_supports("avx2");
#endif
    return PyModule_Create(&definition);
}
