// The campaign's users of <qs/attach.h>: threads of this process, or a process of their own.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lib/util/descriptor.h"
#include "qs/attach.h"

namespace qs::campaign {

// It goes to another process as it is.
struct AttachedQuery {
  static constexpr size_t kMostKeys = 8;
  enum class Call : uint8_t { kGet, kFirst, kMany, kPosition };

  size_t node = 0;  // Among the client's addresses.
  Call call = Call::kGet;
  bool may_wait = true;
  int64_t max_age_ms = -1;
  size_t count = 0;
  std::array<size_t, kMostKeys> keys = {};  // Among Keys().

  // SIGSTOP or SIGKILL, which a process gets as it starts to copy a value; or 0.
  int signal = 0;
  int64_t stop_ms = 0;
};

struct AttachedReply {
  struct Value {
    bool found = false;
    size_t offset = 0;  // In `bytes`.
    size_t size = 0;
    uint64_t index = 0;
  };
  struct Fields {
    int code = QS_OK;
    int signal = 0;  // That did strike. After SIGKILL there is no answer, and a new reader.
    uint64_t index = 0;
    qs_position position = {};
    size_t count = 0;  // Of the keys that the answer speaks of.
    std::array<Value, AttachedQuery::kMostKeys> values = {};
  };

  Fields fields;
  std::string bytes;  // The values, or the text of an error.
};

// Has one qs_reader for each of its nodes, which it keeps whatever happens to them. Steps that fail
// throw.
class AttachedClient {
 public:
  virtual ~AttachedClient() = default;

  virtual AttachedReply Read(const AttachedQuery& query) = 0;
  virtual bool takes_signals() const { return false; }
};

// Thread-safe, so that threads share the readers.
std::unique_ptr<AttachedClient> AttachHere(const std::vector<std::string>& addresses);

// Talks to a process that runs RunReaderProcess, with the other end of `socket` as its input.
std::unique_ptr<AttachedClient> ClientOfProcess(internal::Descriptor socket);

// The process attaches once and forks a worker that reads, and another whenever that one is killed.
// So a new worker starts from memory whose node may have died long ago.
inline constexpr const char* kReaderCommand = "reader";
int RunReaderProcess(const std::vector<std::string>& addresses);

}  // namespace qs::campaign
