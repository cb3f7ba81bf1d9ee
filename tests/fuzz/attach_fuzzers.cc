// Attached readers: what they ask, what the node replies, and the memory that they map.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "lib/attach/clock.h"
#include "lib/attach/queries.h"
#include "lib/db/node_access.h"
#include "lib/memory/mapping.h"
#include "lib/rpc/attach/answers.h"
#include "qs/store.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/support/data.h"
#include "tests/support/files.h"

namespace qs::internal::attach {
namespace {

template <typename Struct>
std::string BytesOf(const Struct& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

struct AttachedRoot {
  AttachedRoot() {
    test::Put(*store, "a", "1");
    test::Put(*store, "zstd", test::Text(5000, 1));
    databases["db"] = AttachedDatabase::Open(NodeAccess::CoreOf(*store)).value();
  }

  test::TempDir dir;
  std::unique_ptr<Store> store =
      Store::Open({.dir = dir.path(), .node = {.attachable = true}}).value();
  AttachedDatabases databases;
};

// The input is the requests of one connection.
void FuzzRequests(std::string_view input) {
  thread_local const AttachedRoot root;
  const AttachedDatabase* database = nullptr;
  for (Request request; input.size() >= sizeof(request); input.remove_prefix(request.bytes)) {
    std::memcpy(&request, input.data(), sizeof(request));
    input.remove_prefix(sizeof(request));
    if (!IsPlausible(request) || request.bytes > input.size()) return;
    const std::string payload(input.substr(0, request.bytes));  // So that ASan sees an overrun.
    const std::optional<Answer> answer =
        AnswerRequest(root.databases, database, request, payload, [] { return false; });
    if (!answer) return;
    Reply reply;
    std::memcpy(&reply, answer->bytes.data(), sizeof(reply));
    Require(answer->bytes.size() == sizeof(reply) + reply.bytes, "a reply states its size");
    Require(reply.code < 0 || reply.size <= request.capacity || reply.bytes == 0,
            "values that do not fit are not sent");
  }
}

Seeds RequestSeeds() {
  const auto request = [](Call call, std::initializer_list<std::string> keys) {
    std::string payload;
    for (const std::string& key : keys) payload += BytesOf(static_cast<uint32_t>(key.size()));
    for (const std::string& key : keys) payload += key;
    return BytesOf(Request{kMagic, call, static_cast<uint32_t>(keys.size()),
                           static_cast<uint32_t>(payload.size()), kSecond, /*capacity=*/100}) +
           payload;
  };
  const std::string greeting = request(Call::kGreet, {"db"});
  return {greeting + request(Call::kPosition, {}) + request(Call::kGetFirst, {"zstd"}),
          greeting + request(Call::kGetFirst, {"b", "a"}) + request(Call::kGetMany, {"a", "b"})};
}

// The arguments of a caller that reads two keys.
struct Caller {
  GetFirstQuery first() { return {{keys.data(), keys.size()}, &position, out()}; }
  GetManyQuery many() { return {{keys.data(), keys.size()}, values.data(), out()}; }
  Output out() { return {buffer.data(), buffer.size(), &size, nullptr}; }

  void CheckValues() const {
    for (const qs_value& value : values) {
      const size_t offset = static_cast<const char*>(value.data) - buffer.data();
      Require(value.data == nullptr ||
                  (offset <= buffer.size() && value.size <= buffer.size() - offset),
              "each value lies in the caller's buffer");
    }
  }

  std::array<qs_key, 2> keys = {{{"a", 1}, {"b", 1}}};
  std::array<qs_value, 2> values = {};
  std::string buffer = std::string(32, '\0');
  size_t position = 0;
  size_t size = 0;
};

// The input is a node's replies to a greeting, to a qs_get_first and to a qs_get_many.
void FuzzReplies(std::string_view input) {
  std::array<int, 2> ends = {};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0,
          "there is a socket");
  Connection connection(ends[0]);
  const Descriptor node(ends[1]);
  send(node.get(), input.data(), input.size(), MSG_NOSIGNAL);
  shutdown(node.get(), SHUT_WR);

  const int64_t deadline = Now() + kSecond;
  Welcome welcome;
  if (connection.ReceiveWelcome(welcome, Now(), deadline) != QS_OK) return;
  const Session session = {.clock_shift = welcome.clock_shift};
  Require(session.AgeAt(Now(), welcome.reply.fresh_at) >= 0, "no age is negative");

  Caller caller;
  Reply reply;
  const auto ask = [&](const auto& query) {
    const Request request = {.call = query.kCall, .capacity = caller.buffer.size()};
    return connection.Ask(request, query.keys, reply, deadline) == QS_OK &&
           (reply.code < 0 || query.TakeReply(reply, connection, deadline) == QS_OK);
  };
  if (!ask(caller.first())) return;
  Require(reply.code != QS_FOUND || caller.position < caller.keys.size(), "a key was found");
  if (ask(caller.many())) caller.CheckValues();
}

Seeds ReplySeeds() {
  const std::string welcome = BytesOf(Reply{.bytes = sizeof(Greeting), .ready = 1, .fresh_at = 5}) +
                              BytesOf(Greeting{.owner = 1, .clock_micros = 9});
  const std::string many = BytesOf(Reply{.bytes = 2 * sizeof(ValueHeader) + 1, .size = 1}) +
                           BytesOf(ValueHeader{1, 7}) + BytesOf(ValueHeader()) + "1";
  std::string cut_short =
      BytesOf(Reply{.bytes = sizeof(Greeting)}) + BytesOf(Greeting{.clock_micros = INT64_MIN});
  cut_short.pop_back();
  return {cut_short, welcome + BytesOf(Reply{.code = QS_FOUND, .bytes = 1, .size = 1}) + "1" + many,
          welcome + BytesOf(Reply{.code = QS_TIMEOUT, .bytes = 4}) + "slow" + many};
}

constexpr size_t kFileBytes = kHugePageBytes;

int NewSealedFile(size_t bytes) {
  const int file = memfd_create("mapping", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  Require(ftruncate(file, static_cast<off_t>(bytes)) == 0 &&
              fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0,
          "there is a memory file");
  return file;
}

// The input is the header of a node's memory, and then the last bytes of that memory. ASan does not
// watch mapped files, so unreadable pages follow, where a lookup that overruns will crash.
int ReadMapping(std::string_view input, Caller& caller) {
  static char* const addresses = MapAlignedZeros(4 * kFileBytes, PROT_NONE);
  Welcome welcome;
  welcome.greeting.layout = kSharedLayout;
  welcome.files = {NewSealedFile(kFileBytes), NewSealedFile(sizeof(ReadSamples))};
  const std::string_view header = input.substr(0, sizeof(SharedHeader));
  const std::string_view tail = input.substr(header.size(), kFileBytes / 2);
  Require(pwrite(welcome.files[0], header.data(), header.size(), 0) >= 0 &&
              pwrite(welcome.files[0], tail.data(), tail.size(),
                     static_cast<off_t>(kFileBytes - tail.size())) >= 0,
          "the memory can be filled");

  Session previous = {.region = {addresses, kHugePageBytes + kFileBytes}};
  Session session = {.previous = &previous};
  if (const int code = session.Map(welcome)) return code;
  if (caller.many().FromMemory(session) == QS_OK) caller.CheckValues();
  caller.first().FromMemory(session);
  return GetQuery{caller.first()}.FromMemory(session);
}

void FuzzMapping(std::string_view input) {
  Caller caller;
  Require(ReadMapping(input, caller) != QS_FOUND || caller.size <= caller.buffer.size(),
          "a value that is found fits in the buffer");
}

// A filter of one block that excludes nothing, and a table of one shard that holds "a".
Seeds MappingSeeds() {
  constexpr size_t kLine = kLineBytes;
  constexpr size_t kTailBytes = 7 * kLine;
  std::string header(sizeof(SharedHeader), '\0');
  const auto set = [&](size_t offset, const std::string& bytes) {
    header.replace(offset, bytes.size(), bytes);
  };
  set(offsetof(SharedHeader, filter.offset), BytesOf(kFileBytes - kTailBytes));
  set(offsetof(SharedHeader, table_offset), BytesOf(kFileBytes - kTailBytes + 2 * kLine));
  set(offsetof(SharedHeader, geometry), BytesOf(hot::Geometry{1, kLine, 4 * kLine, kLine, kLine}));
  set(offsetof(SharedHeader, index), BytesOf(uint64_t{7}));

  const hot::ItemHeader item = {7, /*key_bytes=*/1, /*length=*/1, 0, /*decoded=*/1, 0, 0};
  std::string tail;
  for (std::string line : {BytesOf(uint64_t{1}), std::string(kLine, '\xff'), BytesOf(hot::State{1}),
                           BytesOf(item).substr(0, hot::ItemHeader::kBytes) + "a1",
                           BytesOf(hot::MakeSlot(Hash("a"), 0, item.item_bytes()))}) {
    line.resize(kLine);
    tail += line;
  }
  tail.resize(kTailBytes);
  Caller caller;
  Require(ReadMapping(header + tail, caller) == QS_FOUND, "the seed has today's layout");
  return {header + tail};
}

const Fuzzers kFuzzers = {
    {"attach_requests", FuzzRequests, RequestSeeds, /*repeatable=*/false},
    {"attach_replies", FuzzReplies, ReplySeeds, /*repeatable=*/false},
    {"attach_mapping", FuzzMapping, MappingSeeds},
};

}  // namespace
}  // namespace qs::internal::attach
