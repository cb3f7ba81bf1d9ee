// qs_attach.Reader: <qs/attach.h> for Python, on the stable ABI.
//
// A read first tries memory with the interpreter lock held, since releasing the lock would cost
// more than the read. As usual in Python, a function that fails has set an exception.
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#include "lib/attach/interruption.h"
#include "qs/attach.h"

namespace {

// Beside the codes of <qs/attach.h>: an exception has been set.
constexpr int kRaised = -1000;

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

// The interpreter lock guards every member.
struct Reader {
  PyObject base;
  qs_reader* handle;
  bool closed;
  int calls;            // In progress, and so using `handle`.
  PyObject* arguments;  // With which a pickled copy attaches.
};

Reader& ReaderOf(PyObject* self) { return *reinterpret_cast<Reader*>(self); }

// An array that is on the stack unless it is large. Its items start with no value.
template <typename Item>
class Scratch {
 public:
  Scratch() {}  // NOLINT(modernize-use-equals-default)
  Scratch(const Scratch&) = delete;
  ~Scratch() { Free(); }

  // It does not keep the items.
  bool Reserve(size_t count) {
    if (count <= capacity_) return true;
    Item* const larger = PyMem_New(Item, count);
    if (larger == nullptr) {
      PyErr_NoMemory();
      return false;
    }
    Free();
    items_ = larger;
    capacity_ = count;
    return true;
  }

  Item* data() { return items_; }
  size_t capacity() const { return capacity_; }

 private:
  void Free() {
    if (items_ != small_.data()) PyMem_Free(items_);
  }

  std::array<Item, 4096 / sizeof(Item)> small_;
  Item* items_ = small_.data();
  size_t capacity_ = small_.size();
};

// The exceptions and Position are written in Python, in __init__.py.
Reference PackageClass(const char* name) {
  const Reference package(PyImport_ImportModule("qs_attach"));
  return Reference(package ? PyObject_GetAttrString(package.get(), name) : nullptr);
}

int Raise(const char* name, const char* cause) {
  // The cause may quote a path or a name that is not UTF-8.
  const Reference text(PyUnicode_DecodeUTF8(cause, std::strlen(cause), "backslashreplace"));
  const Reference type = text ? PackageClass(name) : nullptr;
  if (type) PyErr_SetObject(type.get(), text.get());
  return kRaised;
}

int RaiseClosed() { return Raise("ClosedError", "the reader is closed"); }

const char* ExceptionName(int code) {
  switch (code) {
    case QS_WOULD_BLOCK:
      return "WouldBlockError";
    case QS_TIMEOUT:
      return "TimedOutError";
    case QS_STALE:
      return "StaleError";
    case QS_UNAVAILABLE:
      return "UnavailableError";
    case QS_INVALID:
      return "InvalidError";
    case QS_DENIED:
      return "DeniedError";
    case QS_DAMAGED:
      return "DamagedError";
    case QS_EXHAUSTED:
      return "ExhaustedError";
    default:
      return "Error";
  }
}

// Whether `code` is an error, which it then raises.
bool Failed(int code) {
  if (code < 0 && code != kRaised) Raise(ExceptionName(code), qs_last_error());
  return code < 0;
}

// A closed reader keeps its handle until the last call has returned.
void DetachIfUnused(Reader& reader) {
  if (reader.closed && reader.calls == 0) qs_detach(std::exchange(reader.handle, nullptr));
}

// Runs `call`, during which the handle stays valid even if the reader is closed.
template <typename Call>
int Use(Reader& reader, const Call& call) {
  if (reader.closed) return RaiseClosed();
  ++reader.calls;
  const int code = call();
  --reader.calls;
  DetachIfUnused(reader);
  return code;
}

// Runs Python's signal handlers from within a wait, which ends if one of them raises.
class SignalCheck final : public qs::internal::attach::Interruption {
 public:
  bool Requested() override {
    if (!raised) {
      PyEval_RestoreThread(thread);
      raised = PyErr_CheckSignals() != 0;
      thread = PyEval_SaveThread();
    }
    return raised;
  }

  PyThreadState* thread = nullptr;
  bool raised = false;
};

// Makes a call that may wait, without the interpreter lock.
template <typename Call>
int Wait(const Call& call) {
  SignalCheck signals;
  // There is an outer one if a signal handler makes this call.
  auto* const outer = std::exchange(SignalCheck::current, &signals);
  signals.thread = PyEval_SaveThread();
  const int code = call();
  PyEval_RestoreThread(signals.thread);
  SignalCheck::current = outer;
  return signals.raised ? kRaised : code;
}

template <typename Call>
int UseAndWait(Reader& reader, const Call& call) {
  return Use(reader, [&] { return Wait(call); });
}

// Calls `read(false)`, which never waits, and then `read(true)` if the node must be asked.
template <typename Read>
int TryThenWait(const Read& read) {
  const int code = read(false);
  return code != QS_WOULD_BLOCK ? code : Wait([&] { return read(true); });
}

// The bytes that a read returns.
struct Answer {
  // Calls `read()` until the buffer is large enough.
  template <typename Read>
  int Fill(Reader& reader, const Read& read) {
    return Use(reader, [&] {
      while (true) {
        const int code = read();
        if (code != QS_TOO_SMALL) return code;
        if (!buffer.Reserve(size)) return kRaised;
      }
    });
  }

  PyObject* ToBytes() { return PyBytes_FromStringAndSize(buffer.data(), size); }

  Scratch<char> buffer;
  size_t size = 0;
};

// Both types are immutable, so `key` is valid for as long as `object` is, without the lock too.
bool ToKey(PyObject* object, qs_key& key) {
  Py_ssize_t size = 0;
  if (PyBytes_CheckExact(object) || (!PyUnicode_CheckExact(object) && PyBytes_Check(object))) {
    char* data = nullptr;
    PyBytes_AsStringAndSize(object, &data, &size);
    key.data = data;
  } else if (PyUnicode_CheckExact(object) || PyUnicode_Check(object)) {
    key.data = PyUnicode_AsUTF8AndSize(object, &size);
  } else {
    PyErr_Format(PyExc_TypeError, "a key must be bytes or str, not %R", Py_TYPE(object));
    return false;
  }
  key.size = size;
  return key.data != nullptr;
}

struct Keys {
  bool Take(PyObject* iterable) {
    if (PyUnicode_Check(iterable) || PyBytes_Check(iterable)) {
      PyErr_SetString(PyExc_TypeError, "expected a collection of keys, not one key");
      return false;
    }
    objects.reset(PySequence_Tuple(iterable));
    if (!objects) return false;
    count = PyTuple_Size(objects.get());
    if (!keys.Reserve(count)) return false;
    for (size_t i = 0; i < count; ++i) {
      if (!ToKey(PyTuple_GetItem(objects.get(), i), keys.data()[i])) return false;
    }
    return true;
  }

  Reference objects;  // A tuple, since another thread could change a list during a wait.
  Scratch<qs_key> keys;
  size_t count = 0;
};

// Converts seconds for <qs/attach.h>, where -1 means no limit. So do None and infinity here.
bool ToMillis(PyObject* object, const char* name, int64_t& millis) {
  const double seconds = object == Py_None ? HUGE_VAL : PyFloat_AsDouble(object);
  if (PyErr_Occurred() != nullptr) return false;
  if (std::isnan(seconds) || seconds < 0) {
    const Reference type = PackageClass("InvalidError");
    if (type) PyErr_Format(type.get(), "%s must be at least 0 seconds, not %R", name, object);
    return false;
  }
  millis = seconds < 1e12 ? std::llround(seconds * 1000) : -1;
  return true;
}

int ReadOne(Reader& reader, const qs_key& key, bool wait, Answer& answer) {
  return (wait ? qs_get : qs_try_get)(reader.handle, key.data, key.size, answer.buffer.data(),
                                      answer.buffer.capacity(), &answer.size, nullptr);
}

// For an absent key it returns `fallback`, or raises KeyError if that is null.
template <bool kMayWait>
PyObject* Find(PyObject* self, PyObject* key_object, PyObject* fallback) {
  Reader& reader = ReaderOf(self);
  qs_key key;
  if (!ToKey(key_object, key)) return nullptr;
  Answer answer;
  const auto read = [&](bool wait) { return ReadOne(reader, key, wait, answer); };
  const int code = answer.Fill(reader, [&] { return kMayWait ? TryThenWait(read) : read(false); });
  if (Failed(code)) return nullptr;
  if (code == QS_FOUND) return answer.ToBytes();
  if (fallback == nullptr) {
    PyErr_SetObject(PyExc_KeyError, key_object);
    return nullptr;
  }
  Py_INCREF(fallback);
  return fallback;
}

template <bool kMayWait>
PyObject* Get(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count < 1 || count > 2) {
    return PyErr_Format(PyExc_TypeError, "expected 1 or 2 arguments, got %zd", count);
  }
  return Find<kMayWait>(self, arguments[0], count == 2 ? arguments[1] : Py_None);
}

PyObject* Subscript(PyObject* self, PyObject* key) { return Find<true>(self, key, nullptr); }

int Contains(PyObject* self, PyObject* key_object) {
  Reader& reader = ReaderOf(self);
  qs_key key;
  if (!ToKey(key_object, key)) return -1;
  Answer answer;
  const auto read = [&](bool wait) { return ReadOne(reader, key, wait, answer); };
  const int code = Use(reader, [&] { return TryThenWait(read); });
  if (code == QS_FOUND || code == QS_TOO_SMALL) return 1;
  return Failed(code) ? -1 : 0;
}

PyObject* GetFirst(PyObject* self, PyObject* iterable) {
  Reader& reader = ReaderOf(self);
  Keys wanted;
  if (!wanted.Take(iterable)) return nullptr;
  Answer answer;
  size_t position = 0;
  const auto read = [&](bool wait) {
    return (wait ? qs_get_first : qs_try_get_first)(
        reader.handle, wanted.keys.data(), wanted.count, &position, answer.buffer.data(),
        answer.buffer.capacity(), &answer.size, nullptr);
  };
  const int code = answer.Fill(reader, [&] { return TryThenWait(read); });
  if (Failed(code)) return nullptr;
  if (code == QS_ABSENT) Py_RETURN_NONE;
  return Py_BuildValue("ON", PyTuple_GetItem(wanted.objects.get(), position), answer.ToBytes());
}

PyObject* GetMany(PyObject* self, PyObject* iterable) {
  constexpr size_t kUsualValueBytes = 256;
  Reader& reader = ReaderOf(self);
  Keys wanted;
  Scratch<qs_value> values;
  Answer answer;
  if (!wanted.Take(iterable) || !values.Reserve(wanted.count) ||
      (wanted.count <= QS_MAX_KEYS && !answer.buffer.Reserve(wanted.count * kUsualValueBytes))) {
    return nullptr;
  }
  const auto read = [&](bool wait) {
    return (wait ? qs_get_many : qs_try_get_many)(reader.handle, wanted.keys.data(), wanted.count,
                                                  values.data(), answer.buffer.data(),
                                                  answer.buffer.capacity(), &answer.size, nullptr);
  };
  if (Failed(answer.Fill(reader, [&] { return TryThenWait(read); }))) return nullptr;
  Reference list(PyList_New(wanted.count));
  for (size_t i = 0; list && i < wanted.count; ++i) {
    const qs_value& value = values.data()[i];
    PyObject* const item =
        value.data == nullptr
            ? Py_NewRef(Py_None)
            : PyBytes_FromStringAndSize(static_cast<const char*>(value.data), value.size);
    if (item == nullptr) return nullptr;
    PyList_SetItem(list.get(), i, item);
  }
  return list.release();
}

PyObject* Position(PyObject* self, PyObject* /*unused*/) {
  Reader& reader = ReaderOf(self);
  qs_position at{};
  if (Failed(UseAndWait(reader, [&] { return qs_get_position(reader.handle, &at); })))
    return nullptr;
  const Reference type = PackageClass("Position");
  if (!type) return nullptr;
  return PyObject_CallFunction(type.get(), "NNdNN", PyLong_FromUnsignedLongLong(at.generation),
                               PyLong_FromUnsignedLongLong(at.index),
                               at.age_ms < 0 ? HUGE_VAL : static_cast<double>(at.age_ms) / 1000,
                               PyBool_FromLong(at.ready), PyBool_FromLong(at.in_memory));
}

PyObject* WaitFor(PyObject* self, PyObject* arguments, PyObject* keywords) {
  std::array<const char*, 3> names = {"index", "timeout", nullptr};
  PyObject* number = nullptr;
  PyObject* timeout = Py_None;
  int64_t timeout_ms = 0;
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, "O!|O:wait_for",
                                  const_cast<char**>(names.data()), &PyLong_Type, &number,
                                  &timeout) == 0 ||
      !ToMillis(timeout, "timeout", timeout_ms)) {
    return nullptr;
  }
  const uint64_t index = PyLong_AsUnsignedLongLong(number);
  if (PyErr_Occurred() != nullptr) return nullptr;
  Reader& reader = ReaderOf(self);
  if (Failed(UseAndWait(reader, [&] { return qs_wait_for(reader.handle, index, timeout_ms); }))) {
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* Close(PyObject* self, PyObject* /*unused*/) {
  ReaderOf(self).closed = true;
  DetachIfUnused(ReaderOf(self));
  Py_RETURN_NONE;
}

PyObject* Enter(PyObject* self, PyObject* /*unused*/) {
  return ReaderOf(self).closed && Failed(RaiseClosed()) ? nullptr : Py_NewRef(self);
}

PyObject* NewArguments(PyObject* self, PyObject* /*unused*/) {
  const Reader& reader = ReaderOf(self);
  return reader.closed && Failed(RaiseClosed()) ? nullptr : Py_NewRef(reader.arguments);
}

PyObject* New(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  std::array<const char*, 5> names = {"address", "database", "timeout", "max_age", nullptr};
  const char* address = nullptr;
  const char* database = "default";
  const Reference usual_timeout(PyFloat_FromDouble(5));
  PyObject* timeout = usual_timeout.get();
  PyObject* max_age = Py_None;
  int64_t timeout_ms = 0;
  int64_t max_age_ms = 0;
  if (!usual_timeout ||
      PyArg_ParseTupleAndKeywords(arguments, keywords, "s|s$OO:Reader",
                                  const_cast<char**>(names.data()), &address, &database, &timeout,
                                  &max_age) == 0 ||
      !ToMillis(timeout, "timeout", timeout_ms) || !ToMillis(max_age, "max_age", max_age_ms)) {
    return nullptr;
  }
  Reference self(PyType_GenericAlloc(type, 0));
  if (!self) return nullptr;
  Reader& reader = ReaderOf(self.get());
  reader.arguments =
      Py_BuildValue("(ss){sOsO}", address, database, "timeout", timeout, "max_age", max_age);
  if (reader.arguments == nullptr ||
      Failed(UseAndWait(reader, [&] { return qs_attach(address, database, &reader.handle); })) ||
      Failed(qs_set_option(reader.handle, "timeout_ms", timeout_ms)) ||
      (max_age != Py_None && Failed(qs_set_option(reader.handle, "max_age_ms", max_age_ms)))) {
    return nullptr;
  }
  return self.release();
}

void Delete(PyObject* self) {
  const Reference type(reinterpret_cast<PyObject*>(Py_TYPE(self)));
  qs_detach(ReaderOf(self).handle);
  Py_XDECREF(ReaderOf(self).arguments);
  PyObject_Free(self);
}

template <typename Function>
void* Slot(Function* function) {
  return reinterpret_cast<void*>(function);
}

template <typename Function>
PyCFunction Method(Function* function) {
  return reinterpret_cast<PyCFunction>(Slot(function));
}

auto methods = std::to_array<PyMethodDef>({
    {"get", Method(Get<true>), METH_FASTCALL,
     "get($self, key, default=None, /)\n--\n\n"
     "Returns the key's value, or `default` if the key is absent."},
    {"try_get", Method(Get<false>), METH_FASTCALL,
     "try_get($self, key, default=None, /)\n--\n\n"
     "Like get, but raises WouldBlockError rather than ask the node."},
    {"get_many", GetMany, METH_O,
     "get_many($self, keys, /)\n--\n\n"
     "Reads up to 4096 keys at one index. Returns their values, with None for an absent key."},
    {"get_first", GetFirst, METH_O,
     "get_first($self, keys, /)\n--\n\n"
     "Returns the first of the keys that exists and its value, or None. All are judged at one "
     "index."},
    {"position", Position, METH_NOARGS,
     "position($self, /)\n--\n\n"
     "Returns the node's Position. It works while the node is away, and ignores max_age."},
    {"wait_for", Method(WaitFor), METH_VARARGS | METH_KEYWORDS,
     "wait_for($self, /, index, timeout=None)\n--\n\n"
     "Waits until the node is ready and every write through `index` is readable. Raises\n"
     "TimedOutError after `timeout` seconds."},
    {"close", Close, METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Makes later calls raise ClosedError. A call that is waiting in another thread goes on."},
    {"__enter__", Enter, METH_NOARGS, nullptr},
    {"__exit__", Close, METH_VARARGS, nullptr},
    {"__getnewargs_ex__", NewArguments, METH_NOARGS, nullptr},
    {},
});

constexpr const char* kReaderDoc =
    "Reader(address, database='default', *, timeout=5.0, max_age=None)\n--\n\n"
    "A read-only mapping of a database of the node at `address`, which is \"unix:PATH\".\n\n"
    "A key is bytes, or a str that stands for its UTF-8. A value is bytes. A reader has no length\n"
    "and cannot be iterated. Threads and forked children may share it, and unpickling attaches\n"
    "a new one.\n\n"
    "A read waits up to `timeout` seconds for the node, where None means no limit. It raises\n"
    "StaleError rather than use data that may be more than `max_age` seconds old, where None\n"
    "means the node's default and math.inf no limit.";

int AddReader(PyObject* module) {
  auto slots = std::to_array<PyType_Slot>({
      {Py_tp_doc, const_cast<char*>(kReaderDoc)},
      {Py_tp_new, Slot(New)},
      {Py_tp_dealloc, Slot(Delete)},
      {Py_tp_methods, methods.data()},
      {Py_mp_subscript, Slot(Subscript)},
      {Py_sq_contains, Slot(Contains)},
      {},
  });
  PyType_Spec spec = {"qs_attach.Reader", sizeof(Reader), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE, slots.data()};
  const Reference type(PyType_FromSpec(&spec));
  return type ? PyModule_AddObjectRef(module, "Reader", type.get()) : -1;
}

auto module_slots = std::to_array<PyModuleDef_Slot>({{Py_mod_exec, Slot(AddReader)}, {}});

PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT,
                          .m_name = "qs_attach._reader",
                          .m_doc = nullptr,
                          .m_size = 0,
                          .m_methods = nullptr,
                          .m_slots = module_slots.data(),
                          .m_traverse = nullptr,
                          .m_clear = nullptr,
                          .m_free = nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__reader() { return PyModuleDef_Init(&definition); }
