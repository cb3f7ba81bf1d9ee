// What a reader can do to its node, and a node's memory to its reader. These speak the protocol.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <list>
#include <random>
#include <thread>

#include "lib/attach/protocol.h"
#include "lib/memory/shared_memory.h"
#include "lib/util/descriptor.h"
#include "tests/attach/attached.h"

namespace qs::test {
namespace {

using internal::Descriptor;
using internal::ReadSamples;
using internal::SharedHeader;
using internal::attach::Call;
using internal::attach::Greeting;
using internal::attach::Reply;
using internal::attach::Request;
using Files = std::array<Descriptor, 2>;

Descriptor SocketAt(int (*call)(int, const sockaddr*, socklen_t), const std::string& path) {
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un address = {AF_UNIX, {}};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  EXPECT_EQ(call(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)), 0);
  return socket;
}

// One message with the descriptors that go with it.
struct Message {
  static Message Receive(const Descriptor& socket) {
    Message message{std::string(1 << 16, '\0')};
    iovec part = {message.bytes.data(), message.bytes.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control;
    msghdr header = {nullptr, 0, &part, 1, control.data(), control.size(), 0};
    message.bytes.resize(std::max<ssize_t>(recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC), 0));
    if (const cmsghdr* rights = message.bytes.empty() ? nullptr : CMSG_FIRSTHDR(&header)) {
      const auto* const files = reinterpret_cast<const int*>(CMSG_DATA(rights));
      message.files = {Descriptor(files[0]), Descriptor(files[1])};
    }
    return message;
  }

  void Send(const Descriptor& socket) {
    iovec part = {bytes.data(), bytes.size()};
    const cmsghdr rights = {CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::array<char, CMSG_SPACE(2 * sizeof(int))> control;
    const std::array numbers = {files[0].get(), files[1].get()};
    std::memcpy(control.data(), &rights, sizeof(rights));
    std::memcpy(control.data() + CMSG_LEN(0), numbers.data(), sizeof(numbers));
    const msghdr header = {
        nullptr, 0, &part, 1, control.data(), files[0].is_open() ? control.size() : 0, 0};
    sendmsg(socket.get(), &header, MSG_NOSIGNAL);
  }

  std::string bytes;
  Files files = {Descriptor(), Descriptor()};
};

Message RequestFor(Call call, std::string_view key) {
  const uint32_t size = key.size();
  const Request request = {.call = call, .count = 1, .bytes = 4 + size, .capacity = SIZE_MAX};
  return {std::string(reinterpret_cast<const char*>(&request), sizeof(request)) +
          std::string(reinterpret_cast<const char*>(&size), 4) + std::string(key)};
}

// A reader that has been greeted, and does as it likes.
struct RawReader {
  explicit RawReader(const AttachedRoot& root) : socket(SocketAt(connect, root.dir / "attach")) {
    const timeval patience = absl::ToTimeval(kPatience);
    setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    RequestFor(Call::kGreet, "default").Send(socket);
    files = Message::Receive(socket).files;
  }

  Descriptor socket;
  Files files = {Descriptor(), Descriptor()};
};

// Stands between a reader and its node, one connection at a time, and edits each greeting's answer.
class Relay {
 public:
  Relay(const AttachedRoot& root, std::function<void(Message&)> edit)
      : address("unix:" + root.dir / "relay"), listener_(SocketAt(bind, root.dir / "relay")) {
    listen(listener_.get(), 8);
    thread_ = std::jthread([this, &root, edit = std::move(edit)] {
      for (Descriptor reader;
           (reader = Descriptor(accept(listener_.get(), nullptr, nullptr))).is_open();) {
        const Descriptor node = SocketAt(connect, root.dir / "attach");
        for (bool first = true;; first = false) {
          Message request = Message::Receive(reader);
          if (request.bytes.empty()) break;
          request.Send(node);
          Message reply = Message::Receive(node);
          if (first) edit(reply);
          reply.Send(reader);
        }
      }
    });
  }
  ~Relay() { shutdown(listener_.get(), SHUT_RDWR); }

  const std::string address;

 private:
  const Descriptor listener_;
  std::jthread thread_;
};

TEST(Rule20, NothingLetsAReaderWriteTheTables) {
  AttachedRoot root;
  Put(*root.store, "k", "v");
  const RawReader raw(root);
  const int given = raw.files[0].get();
  const Descriptor reopened(open(("/proc/self/fd/" + std::to_string(given)).c_str(), O_RDWR));
  for (const int file : {given, reopened.get()}) {
    EXPECT_EQ(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, file, 0), MAP_FAILED);  // NOLINT
    EXPECT_EQ(pwrite(file, "x", 1, 0), -1);
    EXPECT_EQ(ftruncate(file, 0), -1);
    EXPECT_EQ(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096), -1);
  }
  void* const mapping = mmap(nullptr, 4096, PROT_READ, MAP_SHARED, given, 0);
  EXPECT_EQ(mprotect(mapping, 4096, PROT_READ | PROT_WRITE), -1);
  EXPECT_EQ(madvise(mapping, 4096, MADV_REMOVE), -1);
  EXPECT_EQ(munmap(mapping, 4096), 0);
  EXPECT_EQ(ftruncate(raw.files[1].get(), 0), -1);  // The node would crash on reading it.
  EXPECT_EQ(Attach(root.address).Get("k"), "v");
}

TEST(Rule20, NonsenseAmongTheSamplesChangesNoAnswer) {
  AttachedRoot root;
  Put(*root.store, "k", "v");
  const RawReader raw(root);
  const std::string nonsense = RandomBytes(sizeof(ReadSamples), 1);
  ASSERT_EQ(pwrite(raw.files[1].get(), nonsense.data(), nonsense.size(), 0), nonsense.size());
  ASSERT_TRUE(Eventually([&] {
    uint64_t last = 1;
    return pread(raw.files[1].get(), &last, 8, sizeof(ReadSamples) - 8) == 8 && last == 0;
  }));
  EXPECT_THAT(root.store->Get("k"), Holds("v"));
  EXPECT_EQ(Attach(root.address).Get("k"), "v");
}

TEST(Rule20, ReadersThatStopInMidMessageHoldUpNobody) {
  constexpr int kReaders = 300;  // More than the node has threads for.
  AttachedRoot root({.hot_table_bytes = 0});
  Put(*root.store, "large", RandomBytes(400'000, 1));
  std::list<RawReader> stopped;
  for (int i = 0; i < kReaders; ++i) {
    RawReader& reader = stopped.emplace_back(root);
    ASSERT_TRUE(reader.files[0].is_open()) << "the node did not answer reader " << i;
    reader.files = {Descriptor(), Descriptor()};
    Message request = RequestFor(Call::kGetFirst, "large");
    if (i % 8 == 0) request.bytes.pop_back();
    request.Send(reader.socket);
  }
  Put(*root.store, "k", "v");
  EXPECT_EQ(Attach(root.address).Get("k"), "v");
}

TEST(AttachSocket, ClosesOnWhatIsNotARequest) {
  AttachedRoot root;
  Message too_long = RequestFor(Call::kGreet, "default");
  too_long.bytes[sizeof(Request)] = 100;
  std::array messages = {Message{"GET /v1/kv/k HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n"},
                         RequestFor(Call::kGetFirst, "before a greeting"), std::move(too_long)};
  for (Message& message : messages) {
    const Descriptor socket = SocketAt(connect, root.dir / "attach");
    message.Send(socket);
    EXPECT_EQ(Message::Receive(socket).bytes, "");
  }
}

TEST(AttachSocket, AGreetingWithAnImpossibleClockIsRefused) {
  AttachedRoot root;
  const Relay relay(root, [](Message& welcome) {
    const int64_t clock = INT64_MAX;
    std::memcpy(&welcome.bytes[sizeof(Reply) + offsetof(Greeting, clock_micros)], &clock,
                sizeof(clock));
  });
  EXPECT_EQ(CodeOf([&] { AttachedReader{relay.address}; }), QS_DAMAGED);
}

TEST(UnknownLayout, EveryReadGoesToTheNode) {
  AttachedRoot root;
  const Index index = Put(*root.store, "k", "v");
  const Relay relay(
      root, [](Message& welcome) { ++welcome.bytes[sizeof(Reply) + offsetof(Greeting, layout)]; });
  AttachedReader reader = Attach(relay.address);
  reader.SetMaxAge(absl::ToChronoMilliseconds(kPatience));
  EXPECT_FALSE(reader.position().in_memory);
  EXPECT_EQ(Try(reader, "k"), Tried::kWouldBlock);
  EXPECT_EQ(reader.Get("k"), "v");
  EXPECT_EQ(reader.Get("none"), std::nullopt);
  EXPECT_EQ(reader.MultiGet({"k", "none"}).index, index);
  reader.WaitFor(Put(*root.store, "k", "w"), milliseconds(0));
}

// A sealed copy of the tables, in which `damage` has changed each part that holds anything.
Descriptor DamagedCopy(const Descriptor& tables,
                       const std::function<void(std::string&, off_t)>& damage) {
  Descriptor copy = Must(internal::NewMemoryFile("copy", lseek(tables.get(), 0, SEEK_END)));
  for (off_t at = 0; (at = lseek(tables.get(), at, SEEK_DATA)) >= 0;) {
    std::string part(lseek(tables.get(), at, SEEK_HOLE) - at, '\0');
    EXPECT_EQ(pread(tables.get(), part.data(), part.size(), at), part.size());
    damage(part, at);
    at += pwrite(copy.get(), part.data(), part.size(), at);
  }
  Must(internal::SealMemoryFile(copy, /*against_writes=*/true));
  return copy;
}

TEST(DamagedMapping, GivesAnErrorAndNeverACrash) {
  constexpr int kKeys = 300;
  AttachedRoot root({.hot_table_bytes = 256 << 10});
  Batch batch;
  for (int i = 0; i < kKeys; ++i) batch.Put(Key("k", i), "value");
  Must(root.store->Write(batch));
  std::mt19937_64 random(1);
  bool in_header = false;
  const Relay relay(root, [&](Message& welcome) {
    if (!welcome.files[0].is_open()) return;
    welcome.files[0] = DamagedCopy(welcome.files[0], [&](std::string& part, off_t at) {
      const size_t spared = at == 0 && !in_header ? sizeof(SharedHeader) : 0;
      for (size_t i = spared; i < part.size(); ++i) {
        if (random() % 40 == 0) part[i] = static_cast<char>(random());
      }
    });
  });
  int refused = 0;
  int failed = 0;
  for (int round = 0; round < 40; ++round) {
    in_header = round % 2 == 0;
    refused += static_cast<int>(
        CodeOf([&] {
          const AttachedReader reader(relay.address);
          for (int i = 0; i < kKeys; ++i) {
            const std::string key = Key("k", i);
            failed += static_cast<int>(CodeOf([&] { Try(reader, key); }) == QS_DAMAGED);
            const std::array<qs_key, 2> keys = {{{"none", 4}, {key.data(), key.size()}}};
            std::array<qs_value, 2> values;
            size_t size = 0;
            qs_try_get_many(reader.handle(), keys.data(), 2, values.data(), nullptr, 0, &size,
                            nullptr);
          }
        }) == QS_DAMAGED);
  }
  EXPECT_GT(refused, 0);
  EXPECT_GT(failed, 0);
}

TEST(DamagedMapping, OneThatCouldShrinkIsRefused) {
  AttachedRoot root;
  const Relay relay(root, [](Message& welcome) {
    welcome.files[0] = Must(internal::NewMemoryFile("unsealed", size_t{1} << 30));
  });
  EXPECT_EQ(CodeOf([&] { AttachedReader{relay.address}; }), QS_DAMAGED);
}

}  // namespace
}  // namespace qs::test
