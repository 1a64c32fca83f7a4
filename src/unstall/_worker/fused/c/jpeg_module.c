/* The module `_jpeg`: decodes a region of a JPEG file with libjpeg-turbo. `_jpeg.pyi` describes each function.
 *
 * It is apart from `_kernels` so that those can be built where libjpeg-turbo's headers are missing. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h> /* after stdio.h, which it needs */

#ifndef LIBJPEG_TURBO_VERSION
#error "Only libjpeg-turbo can decode a region."
#endif

enum {
    MARKER = 0xff,
    STUFFING = 0x00,
    FIRST_RESTART = 0xd0,
    LAST_RESTART = 0xd7,
    END_OF_IMAGE = 0xd9,
    /* Subsampled colour is interpolated from its neighbours, so this many columns at the edges of a region differ. */
    MARGIN = 2,
    /* A region starts at a whole block of the file. One narrower than a block would not be interpolated. */
    BLOCK = 16,
    /* Rows start this far past a multiple of 32 bytes. libjpeg-turbo writes aligned rows past the processor's cache,
     * and the next kernel would have to fetch them from memory. */
    ROW_ALIGNMENT = 32,
    ROW_MISALIGNMENT = 8,
};

/* A file, with what Pillow read in its header. */
typedef struct {
    const uint8_t *data;
    Py_ssize_t size;
    int width;
    int height;
    int bands;
} File;

typedef struct {
    int left;
    int top;
    int right;
    int bottom;
} Box;

typedef struct {
    struct jpeg_decompress_struct state;
    struct jpeg_error_mgr errors;
    jmp_buf on_failure;
} Decoder;

static void fail(j_common_ptr state) { longjmp(((Decoder *)state)->on_failure, 1); }

/* A warning means that the file is damaged. What a damaged file gives is left to Pillow. */
static void fail_on_warning(j_common_ptr state, int level) {
    if (level < 0) {
        fail(state);
    }
}

/* Whether the layout is grey, 4:4:4, 4:2:2 or 4:2:0, for which a region is known to equal that part of the whole. */
static bool has_usual_sampling(const struct jpeg_decompress_struct *state) {
    const jpeg_component_info *bands = state->comp_info;
    for (int band = 1; band < state->num_components; band++) {
        if (bands[band].h_samp_factor != 1 || bands[band].v_samp_factor != 1) {
            return false;
        }
    }
    if (state->num_components == 1) {
        return bands[0].h_samp_factor <= 2 && bands[0].v_samp_factor <= 2;
    }
    return bands[0].h_samp_factor <= 2 && bands[0].v_samp_factor <= bands[0].h_samp_factor;
}

/* Reads the header and the tables. Returns false unless the file is of the usual kind, with one scan. */
static bool start(Decoder *decoder, File file) {
    struct jpeg_decompress_struct *state = &decoder->state;
    jpeg_create_decompress(state);
    jpeg_mem_src(state, file.data, (unsigned long)file.size);
    jpeg_read_header(state, TRUE);
    bool is_as_pillow_read = (int)state->image_width == file.width && (int)state->image_height == file.height &&
                             state->num_components == file.bands && state->data_precision == 8;
    if (!is_as_pillow_read || state->arith_code || jpeg_has_multiple_scans(state) || !has_usual_sampling(state)) {
        return false;
    }
    bool has_all_frequencies = state->Ss == 0 && state->Se == DCTSIZE2 - 1; /* a lossless file has not */
    state->out_color_space = JCS_EXT_RGBX;
    return has_all_frequencies && jpeg_start_decompress(state);
}

/* Whether the scan's data goes on to the end-of-image marker, with no other marker between but restarts. */
static bool scan_is_whole(const uint8_t *at, size_t length, bool has_restarts) {
    const uint8_t *end = at + length;
    while ((at = memchr(at, MARKER, (size_t)(end - at))) && end - at >= 2) {
        uint8_t code = at[1];
        bool is_restart = has_restarts && code >= FIRST_RESTART && code <= LAST_RESTART;
        if (code != STUFFING && !is_restart) {
            return code == END_OF_IMAGE;
        }
        at += 2;
    }
    return false;
}

static bool read_rows(Decoder *decoder, Box box, uint8_t *out, size_t stride) {
    struct jpeg_decompress_struct *state = &decoder->state;
    JDIMENSION left = (JDIMENSION)box.left;
    JDIMENSION width = (JDIMENSION)(box.right - box.left);
    if (width < state->output_width) {
        jpeg_crop_scanline(state, &left, &width);
    }
    if ((int)left != box.left || (int)state->output_width != box.right - box.left) {
        return false;
    }
    if (box.top > 0 && (int)jpeg_skip_scanlines(state, (JDIMENSION)box.top) != box.top) {
        return false;
    }
    while ((int)state->output_scanline < box.bottom) {
        JSAMPROW rows[BLOCK];
        int count = 0;
        for (int y = (int)state->output_scanline; y < box.bottom && count < BLOCK; y++) {
            rows[count++] = out + (size_t)(y - box.top) * stride;
        }
        if (jpeg_read_scanlines(state, rows, (JDIMENSION)count) == 0) {
            return false;
        }
    }
    return true;
}

/* Decodes `box` into `out`. If that is NULL, it only checks that the file is whole. */
static bool run_decoder(Decoder *decoder, File file, Box box, uint8_t *out, size_t stride) {
    if (setjmp(decoder->on_failure) || !start(decoder, file)) {
        return false;
    }
    if (out) {
        return read_rows(decoder, box, out, stride);
    }
    const struct jpeg_source_mgr *rest = decoder->state.src;
    return scan_is_whole(rest->next_input_byte, rest->bytes_in_buffer, decoder->state.restart_interval != 0);
}

static bool run_without_gil(File file, Box box, uint8_t *out, size_t stride) {
    PyThreadState *thread = PyEval_SaveThread();
    Decoder decoder;
    memset(&decoder.state, 0, sizeof decoder.state);
    decoder.state.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = fail;
    decoder.errors.emit_message = fail_on_warning;
    bool is_done = run_decoder(&decoder, file, box, out, stride);
    jpeg_destroy_decompress(&decoder.state);
    PyEval_RestoreThread(thread);
    return is_done;
}

static PyObject *py_is_whole(PyObject *module, PyObject *args) {
    File file;
    if (!PyArg_ParseTuple(args, "y#(ii)i", &file.data, &file.size, &file.width, &file.height, &file.bands)) {
        return NULL;
    }
    return PyBool_FromLong(run_without_gil(file, (Box){0}, NULL, 0));
}

static Box widen(Box box, int image_width) {
    box.left = box.left < MARGIN ? 0 : (box.left - MARGIN) / BLOCK * BLOCK;
    box.right = box.right + MARGIN < box.left + BLOCK ? box.left + BLOCK : box.right + MARGIN;
    if (box.right > image_width) {
        box.right = image_width;
    }
    if (box.right - box.left < BLOCK && box.left > 0) {
        box.left -= BLOCK;
    }
    return box;
}

static PyObject *py_decode(PyObject *module, PyObject *args) {
    File file;
    Box wanted;
    if (!PyArg_ParseTuple(args, "y#(ii)i(iiii)", &file.data, &file.size, &file.width, &file.height, &file.bands,
                          &wanted.left, &wanted.top, &wanted.right, &wanted.bottom)) {
        return NULL;
    }
    bool fits_width = 0 <= wanted.left && wanted.left < wanted.right && wanted.right <= file.width;
    bool fits_height = 0 <= wanted.top && wanted.top < wanted.bottom && wanted.bottom <= file.height;
    if (!fits_width || !fits_height || file.width > UINT16_MAX || file.height > UINT16_MAX) {
        PyErr_SetString(PyExc_ValueError, "the box lies outside the image");
        return NULL;
    }

    Box box = widen(wanted, file.width);
    size_t stride = ((size_t)(box.right - box.left) * 4 + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
    uint64_t size = (uint64_t)stride * (uint64_t)(box.bottom - box.top) + ROW_ALIGNMENT;
    PyObject *data = size > PY_SSIZE_T_MAX ? PyErr_NoMemory() : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!data) {
        return NULL;
    }
    uint8_t *memory = (uint8_t *)PyBytes_AsString(data);
    size_t offset = (ROW_MISALIGNMENT - (uintptr_t)memory) % ROW_ALIGNMENT;
    if (!run_without_gil(file, box, memory + offset, stride)) {
        Py_DECREF(data);
        Py_RETURN_NONE;
    }
    Py_ssize_t first = (Py_ssize_t)offset + 4 * (wanted.left - box.left);
    return Py_BuildValue("Nniin", data, first, wanted.right - wanted.left, wanted.bottom - wanted.top,
                         (Py_ssize_t)stride);
}

static PyMethodDef functions[] = {
    {"is_whole", py_is_whole, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_methods = functions};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModule_Create(&definition); }
