#include "tests/campaign/attached_client.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "absl/time/clock.h"
#include "qs/attached_reader.h"
#include "tests/campaign/history.h"
#include "tests/support/data.h"

namespace qs::campaign {
namespace {

using Call = AttachedQuery::Call;
using Fields = AttachedReply::Fields;

constexpr size_t kBufferBytes = size_t{4} << 20;  // Room for the longest values of all the keys.

AttachedReader AttachOnceListening(const std::string& address) {
  test::Eventually([&] {
    qs_reader* probe = nullptr;
    const int code = qs_attach(address.c_str(), nullptr, &probe);
    qs_detach(probe);
    return code == QS_OK;
  });
  AttachedReader reader(address);
  reader.SetTimeout(std::chrono::milliseconds(30));
  return reader;
}

class Readers {
 public:
  explicit Readers(const std::vector<std::string>& addresses) : locks_(addresses.size()) {
    for (const std::string& address : addresses) readers_.push_back(AttachOnceListening(address));
  }

  AttachedReply Read(const AttachedQuery& query, char* buffer) {
    qs_reader* const reader = readers_.at(query.node).handle();
    if (query.max_age_ms < 0) return ReadFrom(reader, query, buffer);
    // The limit is an option of the whole reader, so no other thread may change it meanwhile.
    const std::lock_guard lock(locks_[query.node]);
    qs_set_option(reader, "max_age_ms", query.max_age_ms);
    AttachedReply reply = ReadFrom(reader, query, buffer);
    qs_set_option(reader, "max_age_ms", -1);
    return reply;
  }

 private:
  static AttachedReply ReadFrom(qs_reader* reader, const AttachedQuery& query, char* buffer) {
    std::array<qs_key, AttachedQuery::kMostKeys> keys = {};
    for (size_t i = 0; i < query.count; ++i) {
      keys[i] = {Keys()[query.keys[i]].data(), Keys()[query.keys[i]].size()};
    }
    Fields got = {.count = query.count};
    size_t size = 0;
    if (query.call == Call::kPosition) {
      got.code = qs_get_position(reader, &got.position);
    } else if (query.call == Call::kGet) {
      got.code = (query.may_wait ? qs_get : qs_try_get)(reader, keys[0].data, keys[0].size, buffer,
                                                        kBufferBytes, &size, &got.index);
    } else if (query.call == Call::kFirst) {
      size_t position = 0;
      got.code = (query.may_wait ? qs_get_first : qs_try_get_first)(
          reader, keys.data(), query.count, &position, buffer, kBufferBytes, &size, &got.index);
      if (got.code == QS_FOUND) got.count = position + 1;
    } else {
      std::array<qs_value, AttachedQuery::kMostKeys> values = {};
      got.code = (query.may_wait ? qs_get_many : qs_try_get_many)(
          reader, keys.data(), query.count, values.data(), buffer, kBufferBytes, &size, &got.index);
      for (size_t i = 0; i < query.count && got.code == QS_OK; ++i) {
        if (values[i].data == nullptr) continue;
        const size_t offset = static_cast<const char*>(values[i].data) - buffer;
        got.values[i] = {true, offset, values[i].size, values[i].index};
      }
    }
    if (got.code == QS_FOUND) got.values.at(got.count - 1) = {true, 0, size, got.index};
    return {got, got.code < 0 ? qs_last_error() : std::string(buffer, size)};
  }

  std::vector<AttachedReader> readers_;
  std::vector<std::mutex> locks_;
};

class LocalClient final : public AttachedClient {
 public:
  explicit LocalClient(const std::vector<std::string>& addresses) : readers_(addresses) {}

  AttachedReply Read(const AttachedQuery& query) override {
    thread_local std::vector<char> buffer(kBufferBytes);
    return readers_.Read(query, buffer.data());
  }

 private:
  Readers readers_;
};

// The socket blocks, and no handler runs while it is used, so a transfer is whole or has failed.
bool Send(int socket, const void* from, size_t size) {
  return send(socket, from, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size);
}
bool Receive(int socket, void* into, size_t size) {
  return size == 0 || recv(socket, into, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

bool SendReply(const AttachedReply& reply) {
  const size_t size = reply.bytes.size();
  std::string message(reinterpret_cast<const char*>(&reply.fields), sizeof(Fields));
  message.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(reply.bytes);
  return Send(STDIN_FILENO, message.data(), message.size());
}

class ProcessClient final : public AttachedClient {
 public:
  explicit ProcessClient(internal::Descriptor socket) : socket_(std::move(socket)) {}

  AttachedReply Read(const AttachedQuery& query) override {
    const int socket = socket_.get();
    AttachedReply reply;
    size_t size = 0;
    if (Send(socket, &query, sizeof(query)) && Receive(socket, &reply.fields, sizeof(Fields)) &&
        Receive(socket, &size, sizeof(size))) {
      reply.bytes.resize(size);
      if (Receive(socket, reply.bytes.data(), size)) return reply;
    }
    throw std::runtime_error("a reader's process ended by itself");
  }
  bool takes_signals() const override { return true; }

 private:
  const internal::Descriptor socket_;
};

// A signal from outside would seldom land within a read. So the worker protects its buffer, and
// signals itself when the library first writes there: after it has found a value, and before it has
// checked that nothing changed. The master shares this.
struct Trap {
  char* buffer = nullptr;
  std::atomic<int> armed = 0;
  std::atomic<int> struck = 0;
  std::atomic<int64_t> stop_ms = 0;
};
Trap* trap = nullptr;

void Spring(int /*signal*/) {
  const int signal = trap->armed.exchange(0);
  if (signal == 0) _exit(1);  // A real crash.
  mprotect(trap->buffer, kBufferBytes, PROT_READ | PROT_WRITE);
  trap->struck = signal;
  kill(getpid(), signal);
}

[[noreturn]] void Work(Readers& readers) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::signal(SIGSEGV, Spring);
  for (AttachedQuery query; Receive(STDIN_FILENO, &query, sizeof(query));) {
    trap->struck = 0;
    trap->stop_ms = query.stop_ms;
    trap->armed = query.signal;
    if (query.signal != 0) mprotect(trap->buffer, kBufferBytes, PROT_READ);
    AttachedReply reply = readers.Read(query, trap->buffer);
    if (trap->armed.exchange(0) != 0) mprotect(trap->buffer, kBufferBytes, PROT_READ | PROT_WRITE);
    reply.fields.signal = trap->struck;
    if (!SendReply(reply)) break;
  }
  _exit(0);
}

void* MapMemory(size_t bytes, int sharing) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
}

}  // namespace

std::unique_ptr<AttachedClient> AttachHere(const std::vector<std::string>& addresses) {
  return std::make_unique<LocalClient>(addresses);
}

std::unique_ptr<AttachedClient> ClientOfProcess(internal::Descriptor socket) {
  return std::make_unique<ProcessClient>(std::move(socket));
}

int RunReaderProcess(const std::vector<std::string>& addresses) {
  Readers readers(addresses);
  trap = new (MapMemory(sizeof(Trap), MAP_SHARED))
      Trap{static_cast<char*>(MapMemory(kBufferBytes, MAP_PRIVATE))};
  while (true) {
    const pid_t worker = fork();
    if (worker == 0) Work(readers);
    int status = 0;
    while (worker > 0 && waitpid(worker, &status, WUNTRACED) == worker && WIFSTOPPED(status)) {
      absl::SleepFor(absl::Milliseconds(trap->stop_ms.load()));
      kill(worker, SIGCONT);
    }
    if (status != SIGKILL || trap->struck != SIGKILL) return status == 0 ? 0 : 1;
    if (!SendReply({{.signal = SIGKILL}, ""})) return 0;
  }
}

}  // namespace qs::campaign
