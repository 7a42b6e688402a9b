/* The Python binding. It takes raw addresses, so codec/native.py is its only caller. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "codec.h"

static const Loops *supported[3]; /* fastest first */
static int supported_count;

static void find_supported(void) {
  supported_count = 0;
#ifdef __x86_64__
  const int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    supported[supported_count++] = &avx512_loops;
  if (has_avx2) supported[supported_count++] = &avx2_loops;
#endif
  supported[supported_count++] = &baseline_loops;
}

/* (address, pitch, type) */
static int parse_values(PyObject *tuple, Values *values) {
  unsigned long long data;
  long long pitch;
  if (!PyArg_ParseTuple(tuple, "KLi", &data, &pitch, &values->type)) return 0;
  values->data = (char *)(uintptr_t)data;
  values->pitch = pitch;
  return 1;
}

/* The number of an instruction set. */
static int parse_loops(PyObject *number, const Loops **loops) {
  const long index = PyLong_AsLong(number);
  if (index < 0 || index >= supported_count) {
    PyErr_Format(PyExc_ValueError, "this processor has no instruction set %ld", index);
    return 0;
  }
  *loops = supported[index];
  return 1;
}

/* (instruction set, table, parts, threads, rows or nothing) */
static int parse_job(PyObject *tuple, Job *job) {
  const char *table, *rows;
  Py_ssize_t size, rows_size;
  long long parts;
  if (!PyArg_ParseTuple(tuple, "O&y#Liy#", parse_loops, &job->loops, &table, &size, &parts, &job->threads, &rows,
                        &rows_size))
    return 0;
  job->segments = (const Segment *)table;
  job->segment_count = size / sizeof(Segment);
  job->parts = parts;
  job->rows = rows_size ? (const int64_t *)rows : NULL;
  return 1;
}

/* (address of the codes, address of the scales, pitch) */
static int parse_encoded(PyObject *tuple, Encoded *encoded) {
  unsigned long long codes, scales;
  long long pitch;
  if (!PyArg_ParseTuple(tuple, "KKL", &codes, &scales, &pitch)) return 0;
  *encoded = (Encoded){(char *)(uintptr_t)codes, (char *)(uintptr_t)scales, pitch};
  return 1;
}

/* (messages, their count, their pitch, own values, own position, factor) */
static int parse_terms(PyObject *tuple, Terms *terms) {
  long long count, pitch, own_at;
  if (!PyArg_ParseTuple(tuple, "O&LLO&Lf", parse_encoded, &terms->first, &count, &pitch, parse_values,
                        &terms->own, &own_at, &terms->factor))
    return 0;
  terms->count = count, terms->pitch = pitch, terms->own_at = own_at;
  return 1;
}

/* (seed, and the addresses of the limits' three columns) */
static int parse_options(PyObject *tuple, Options *options) {
  unsigned int seed;
  unsigned long long limit, amax, saturated;
  if (!PyArg_ParseTuple(tuple, "IKKK", &seed, &limit, &amax, &saturated)) return 0;
  *options = (Options){seed, (float *)(uintptr_t)limit, (uint32_t *)(uintptr_t)amax,
                       (int64_t *)(uintptr_t)saturated};
  return 1;
}

static PyObject *encode(PyObject *module, PyObject *args) {
  Job job;
  Values values;
  Encoded out;
  Options options;
  int done;
  if (!PyArg_ParseTuple(args, "O&O&O&O&", parse_job, &job, parse_values, &values, parse_encoded,
                        &out, parse_options, &options))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  done = encode_parts(&job, values, out, &options);
  Py_END_ALLOW_THREADS
  return done ? Py_BuildValue("") : PyErr_NoMemory();
}

static PyObject *decode(PyObject *module, PyObject *args) {
  Job job;
  Encoded encoded;
  Values out;
  int done;
  if (!PyArg_ParseTuple(args, "O&O&O&", parse_job, &job, parse_encoded, &encoded, parse_values, &out))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  done = decode_parts(&job, encoded, out);
  Py_END_ALLOW_THREADS
  return done ? Py_BuildValue("") : PyErr_NoMemory();
}

static PyObject *decode_sum(PyObject *module, PyObject *args) {
  Job job;
  Terms terms;
  Values out;
  int done;
  if (!PyArg_ParseTuple(args, "O&O&O&", parse_job, &job, parse_terms, &terms, parse_values, &out))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  done = sum_parts(&job, &terms, out);
  Py_END_ALLOW_THREADS
  return done ? Py_BuildValue("") : PyErr_NoMemory();
}

static PyObject *decode_sum_encode(PyObject *module, PyObject *args) {
  Job job;
  Terms terms;
  Encoded out;
  Options options;
  int done;
  if (!PyArg_ParseTuple(args, "O&O&O&O&", parse_job, &job, parse_terms, &terms, parse_encoded, &out,
                        parse_options, &options))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  done = sum_and_encode_parts(&job, &terms, out, &options);
  Py_END_ALLOW_THREADS
  return done ? Py_BuildValue("") : PyErr_NoMemory();
}

/* (address, pitch, length) */
static int parse_rows(PyObject *tuple, Rows *rows) {
  unsigned long long data;
  long long pitch, length;
  if (!PyArg_ParseTuple(tuple, "KLL", &data, &pitch, &length)) return 0;
  *rows = (Rows){(char *)(uintptr_t)data, pitch, length};
  return 1;
}

static PyObject *delta_encode(PyObject *module, PyObject *args) {
  const Loops *loops;
  int threads;
  Element element;
  Rows values, base, out;
  if (!PyArg_ParseTuple(args, "O&i(ii)O&O&O&", parse_loops, &loops, &threads, &element.size, &element.mantissa_bits,
                        parse_rows, &values, parse_rows, &base, parse_rows, &out))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  encode_delta(loops, threads, element, values.data, base.data, base.length, out.data);
  Py_END_ALLOW_THREADS
  return Py_BuildValue("");
}

static PyObject *delta_apply(PyObject *module, PyObject *args) {
  const Loops *loops;
  int threads, done;
  Element element;
  Rows messages, bases;
  long long rows;
  if (!PyArg_ParseTuple(args, "O&i(ii)O&O&L", parse_loops, &loops, &threads, &element.size, &element.mantissa_bits,
                        parse_rows, &messages, parse_rows, &bases, &rows))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  done = apply_deltas(loops, threads, element, messages, bases, rows);
  Py_END_ALLOW_THREADS
  return PyBool_FromLong(done);
}

static PyObject *checksum(PyObject *module, PyObject *args) {
  const Loops *loops;
  int threads;
  Rows words;
  uint32_t sum;
  if (!PyArg_ParseTuple(args, "O&iO&", parse_loops, &loops, &threads, parse_rows, &words)) return NULL;
  Py_BEGIN_ALLOW_THREADS
  sum = checksum_words(loops, threads, words.data, words.length);
  Py_END_ALLOW_THREADS
  return PyLong_FromLong((int32_t)sum);
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
  PyObject *names = PyTuple_New(supported_count);
  for (int i = 0; names && i < supported_count; i++) {
    PyObject *name = PyUnicode_FromString(supported[i]->name);
    if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"decode_sum", decode_sum, METH_VARARGS, NULL},
    {"decode_sum_encode", decode_sum_encode, METH_VARARGS, NULL},
    {"encode_delta", delta_encode, METH_VARARGS, NULL},
    {"apply_deltas", delta_apply, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
  find_supported();
  fill_rotation_signs();
  return PyModule_Create(&definition);
}
