// The functions of <qs/attach.h>.
#pragma GCC visibility push(default)
#include "qs/attach.h"
#pragma GCC visibility pop

#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>

#include "lib/attach/reader.h"

struct qs_reader : qs::internal::attach::Reader {};  // NOLINT(readability-identifier-naming)

namespace qs::internal::attach {
namespace {

int NullArgument() { return Fail(QS_INVALID, "an argument is NULL that may not be"); }

bool IsComplete(const qs_reader* reader, const Output& out) {
  return reader != nullptr && out.size != nullptr && (out.buffer != nullptr || out.capacity == 0);
}

Output OutputOf(void* buffer, size_t capacity, size_t* size, uint64_t* index) {
  return {static_cast<char*>(buffer), capacity, size, index};
}

int64_t ToMicros(int64_t millis) {
  return millis < 0 || millis > kNoLimit / kMillisecond ? kNoLimit : millis * kMillisecond;
}

template <typename Query>
int ReadSeveral(qs_reader* reader, const Query& query, const void* results, Waiting waiting) {
  if (!IsComplete(reader, query.out) || results == nullptr ||
      (query.keys.keys == nullptr && query.keys.count != 0)) {
    return NullArgument();
  }
  if (query.keys.count > QS_MAX_KEYS) {
    return Fail(QS_INVALID, "%zu keys were given; the limit is %d", query.keys.count, QS_MAX_KEYS);
  }
  if (const Session* const session = reader->ReadableAtOnce()) [[likely]] {
    const int code = query.FromMemory(*session);
    if (code != kNotInMemory && reader->IsCurrent(session)) return code;
  }
  return reader->Read(query, waiting);
}

int GetMany(qs_reader* reader, Keys keys, qs_value* values, const Output& out, Waiting waiting) {
  const void* const results = keys.count == 0 ? static_cast<const void*>("") : values;
  return ReadSeveral(reader, GetManyQuery{keys, values, out}, results, waiting);
}

// The read of one key is three functions, so that the path to "absent" has as few instructions as
// possible; api/get.cc says why. Get asks the key filter, GetPastFilter searches the hot table, and
// GetWithAllChecks does everything else.

template <Waiting kWaiting>
[[gnu::noinline]] int GetWithAllChecks(qs_reader* reader, const void* key, size_t key_size,
                                       const Output& out) {
  if (!IsComplete(reader, out) || (key == nullptr && key_size != 0)) return NullArgument();
  const qs_key one = {key, key_size};
  size_t position = 0;
  return reader->Read(GetQuery{{{&one, 1}, &position, out}}, kWaiting);
}

template <Waiting kWaiting>
[[gnu::noinline, gnu::flatten]] int GetPastFilter(qs_reader* reader, const void* key,
                                                  size_t key_size, const Output& out,
                                                  const Session* session, uint64_t hash) {
  if (!IsComplete(reader, out)) return NullArgument();
  const int code =
      GetQuery::FromTable(*session, {static_cast<const char*>(key), key_size}, hash, out);
  if (code != kNotInMemory && reader->IsCurrent(session)) [[likely]] {
    return code;
  }
  return GetWithAllChecks<kWaiting>(reader, key, key_size, out);
}

template <Waiting kWaiting>
int Get(qs_reader* reader, const void* key, size_t key_size, void* value, size_t capacity,
        size_t* size, uint64_t* index) {
  const Session* const session =
      reader != nullptr && key != nullptr ? reader->ReadableAtOnce() : nullptr;
  if (session != nullptr) [[likely]] {
    const uint64_t hash = InlineHash({static_cast<const char*>(key), key_size});
    if (!session->filter.Excludes(hash)) {
      return GetPastFilter<kWaiting>(reader, key, key_size, OutputOf(value, capacity, size, index),
                                     session, hash);
    }
    if (reader->IsCurrent(session)) [[likely]] {
      return QS_ABSENT;
    }
  }
  return GetWithAllChecks<kWaiting>(reader, key, key_size, OutputOf(value, capacity, size, index));
}

}  // namespace
}  // namespace qs::internal::attach

using namespace qs::internal::attach;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter)

int qs_attach(const char* address, const char* database, qs_reader** out) {
  constexpr std::string_view kScheme = "unix:";
  if (address == nullptr || out == nullptr) return NullArgument();
  *out = nullptr;
  std::string_view path = address;
  if (strncmp(address, kScheme.data(), kScheme.size()) != 0) {
    return Fail(QS_INVALID, "the address must be unix:PATH, not \"%s\"", address);
  }
  path.remove_prefix(kScheme.size());
  void* const memory = malloc(sizeof(qs_reader));
  if (memory == nullptr) return Fail(QS_EXHAUSTED, "there is no memory for a reader");
  auto* const reader = new (memory) qs_reader;
  const int code = reader->Open(path, database != nullptr ? database : "default");
  if (code == QS_OK) {
    *out = reader;
  } else {
    qs_detach(reader);
  }
  return code;
}

void qs_detach(qs_reader* reader) {
  if (reader != nullptr) reader->~qs_reader();
  free(reader);
}

int qs_set_option(qs_reader* reader, const char* name, int64_t value) {
  if (reader == nullptr || name == nullptr) return NullArgument();
  if (value < -1) return Fail(QS_INVALID, "%s must be at least 0, or -1 for no limit", name);
  if (std::string_view(name) == "timeout_ms") {
    reader->set_timeout(ToMicros(value));
  } else if (std::string_view(name) == "max_age_ms") {
    reader->set_max_age(ToMicros(value));
  } else {
    return Fail(QS_INVALID, "there is no option \"%s\", only timeout_ms and max_age_ms", name);
  }
  return QS_OK;
}

[[gnu::flatten]] int qs_get(qs_reader* reader, const void* key, size_t key_size, void* value,
                            size_t capacity, size_t* size, uint64_t* index) {
  return Get<Waiting::kAllowed>(reader, key, key_size, value, capacity, size, index);
}

[[gnu::flatten]] int qs_try_get(qs_reader* reader, const void* key, size_t key_size, void* value,
                                size_t capacity, size_t* size, uint64_t* index) {
  return Get<Waiting::kForbidden>(reader, key, key_size, value, capacity, size, index);
}

int qs_get_first(qs_reader* reader, const qs_key* keys, size_t count, size_t* position, void* value,
                 size_t capacity, size_t* size, uint64_t* index) {
  const GetFirstQuery query = {{keys, count}, position, OutputOf(value, capacity, size, index)};
  return ReadSeveral(reader, query, position, Waiting::kAllowed);
}

int qs_try_get_first(qs_reader* reader, const qs_key* keys, size_t count, size_t* position,
                     void* value, size_t capacity, size_t* size, uint64_t* index) {
  const GetFirstQuery query = {{keys, count}, position, OutputOf(value, capacity, size, index)};
  return ReadSeveral(reader, query, position, Waiting::kForbidden);
}

int qs_get_many(qs_reader* reader, const qs_key* keys, size_t count, qs_value* values, void* buffer,
                size_t capacity, size_t* size, uint64_t* index) {
  return GetMany(reader, {keys, count}, values, OutputOf(buffer, capacity, size, index),
                 Waiting::kAllowed);
}

int qs_try_get_many(qs_reader* reader, const qs_key* keys, size_t count, qs_value* values,
                    void* buffer, size_t capacity, size_t* size, uint64_t* index) {
  return GetMany(reader, {keys, count}, values, OutputOf(buffer, capacity, size, index),
                 Waiting::kForbidden);
}

int qs_get_position(qs_reader* reader, qs_position* out) {
  return reader == nullptr || out == nullptr ? NullArgument() : reader->GetPosition(*out);
}

int qs_wait_for(qs_reader* reader, uint64_t index, int64_t timeout_ms) {
  return reader == nullptr ? NullArgument() : reader->WaitFor(index, ToMicros(timeout_ms));
}

const char* qs_last_error() { return LastErrorText().data(); }

// NOLINTEND(readability-identifier-naming,readability-non-const-parameter)
