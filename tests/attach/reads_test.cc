// What an attached reader answers while its node is there.
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <future>
#include <vector>

#include "tests/attach/attached.h"

namespace qs::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// With everything in memory, with a little, and with nothing.
class AttachedReads : public ::testing::TestWithParam<std::optional<size_t>> {
 protected:
  AttachedRoot root_{{.hot_table_bytes = GetParam()}};
  Store& store_ = *root_.store;
  AttachedReader reader_ = Attach(root_.address);
};
INSTANTIATE_TEST_SUITE_P(Table, AttachedReads, ::testing::Values(std::nullopt, 64 << 10, 0));

TEST_P(AttachedReads, GiveWhatTheNodeHolds) {
  const std::string compressed = Text(300'000, 1);
  const std::string binary_key("\0\xff", 2);
  const Index first = Must(store_.Write(
      Batch().Put("a", "1").Put("empty", "").Put("large", compressed).Put(binary_key, binary_key)));
  const Index second = Must(store_.Write(Batch().Put("b", "2").Put("gone", "x")));
  const Index last = Delete(store_, "gone");

  std::string value;
  for (int pass = 0; pass < 2; ++pass) {  // The first may bring values into memory.
    EXPECT_EQ(reader_.GetInto("a", value), first);
    EXPECT_EQ(value, "1");
    EXPECT_EQ(reader_.Get("empty"), "");
    EXPECT_EQ(reader_.Get("large"), compressed);
    EXPECT_EQ(reader_.Get(binary_key), binary_key);
    for (const std::string& key : {std::string("gone"), std::string(), std::string(9000, 'k')}) {
      EXPECT_EQ(reader_.Get(key), std::nullopt);
    }

    const AttachedReader::Values many = reader_.MultiGet({"b", "gone", "empty", "large", "b"});
    EXPECT_THAT(many.values, ElementsAre("2", std::nullopt, "", compressed, "2"));
    EXPECT_EQ(many.index, last);
    EXPECT_THAT(reader_.MultiGet({}).values, ElementsAre());

    const auto match =
        reader_.GetFirst({"none", "gone", "b", "a"}, value).value_or(AttachedReader::Match());
    EXPECT_EQ(match.position, 2);
    EXPECT_EQ(match.index, second);
    EXPECT_EQ(value, "2");
    EXPECT_FALSE(reader_.GetFirst({"none", "gone"}, value));
  }
}

TEST_P(AttachedReads, SayHowLargeTheBufferMustBeAndStayWithinIt) {
  Put(store_, "k", "12345");
  std::array<char, 8> buffer = {'.', '.', '.', '.', '.', '.', '.', '.'};
  size_t size = 0;
  EXPECT_EQ(qs_get(reader_.handle(), "k", 1, buffer.data(), 4, &size, nullptr), QS_TOO_SMALL);
  EXPECT_EQ(size, 5);
  EXPECT_EQ(qs_get(reader_.handle(), "k", 1, nullptr, 0, &size, nullptr), QS_TOO_SMALL);
  const std::array<qs_key, 2> keys = {{{"k", 1}, {"k", 1}}};
  std::array<qs_value, 2> values;
  EXPECT_EQ(qs_get_many(reader_.handle(), keys.data(), 2, values.data(), buffer.data(), 7, &size,
                        nullptr),
            QS_TOO_SMALL);
  EXPECT_EQ(size, 10);
  EXPECT_EQ(buffer.back(), '.');
  EXPECT_EQ(qs_get(reader_.handle(), "k", 1, buffer.data(), 5, &size, nullptr), QS_FOUND);
}

// Each write sets every key to its own index, and adds enough keys that the filter is replaced.
TEST_P(AttachedReads, SeeWholeBatchesAndNeverGoBack) {
  constexpr Index kWrites = 150;
  const std::vector<std::string_view> keys = {"a", "b", "c", "d"};
  const auto write = [&](Index index) {
    Batch batch;
    for (const std::string_view key : keys) batch.Put(key, std::to_string(index));
    for (int i = 0; i < 100; ++i) batch.Put(Key(std::to_string(index) + "/", i), Text(200, i));
    ASSERT_EQ(Must(store_.Write(batch)), index);
  };
  write(1);
  const auto read = [&] {
    for (Index seen = 1; seen < kWrites;) {
      const AttachedReader::Values many = reader_.MultiGet(keys);
      ASSERT_GE(many.index, seen);
      for (const auto& value : many.values) ASSERT_EQ(value, std::to_string(many.index));
      ASSERT_TRUE(reader_.Get(Key(std::to_string(many.index) + "/", 7)));
      std::string value;
      seen = reader_.GetInto("d", value).value_or(0);
      ASSERT_GE(seen, many.index);
    }
  };
  const std::array readers = {std::async(std::launch::async, read),
                              std::async(std::launch::async, read)};
  for (Index index = 2; index <= kWrites; ++index) {
    write(index);
    if (index % 30 == 0) Must(store_.Compact());
  }
  EXPECT_GT(Must(store_.Stats()).filter_rebuilds, 4);
}

TEST_P(AttachedReads, WorkInForkedWorkersBesideTheirMaster) {
  constexpr int kKeys = 200;
  Batch batch;
  for (int i = 0; i < kKeys; ++i) batch.Put(Key("k", i), Key("v", i));
  Must(store_.Write(batch));
  const auto all_are_right = [&] {
    for (int i = 0; i < kKeys; ++i) {
      if (reader_.Get(Key("k", i)) != Key("v", i)) return false;
    }
    return true;
  };
  ASSERT_TRUE(all_are_right());  // The master now has a connection, which no worker may use.
  std::array<pid_t, 3> workers;
  for (pid_t& worker : workers) {
    worker = fork();
    if (worker == 0) _exit(all_are_right() ? 0 : 1);
  }
  EXPECT_TRUE(all_are_right());
  for (const pid_t worker : workers) {
    int status = -1;
    waitpid(worker, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

TEST(Attached, ReadsFromMemoryMakeNoSystemCall) {
  AttachedRoot root;
  Must(root.store->Write(Batch().Put("k", "v").Put("deleted", "v").Put("other", "v")));
  Must(root.store->Compact());
  Delete(*root.store, "deleted");  // The filter still has it.
  const AttachedReader reader = Attach(root.address);
  const pid_t child = fork();
  if (child == 0) {
    const std::array<qs_key, 3> keys = {{{"none", 4}, {"deleted", 7}, {"k", 1}}};
    std::array<qs_value, 3> values;
    std::array<char, 8> buffer;
    size_t size = 0;
    size_t position = 0;
    qs_reader* const handle = reader.handle();
    const auto all_are_right = [&] {
      return qs_get(handle, "k", 1, buffer.data(), 8, &size, nullptr) == QS_FOUND &&
             qs_get(handle, "none", 4, buffer.data(), 8, &size, nullptr) == QS_ABSENT &&
             qs_get(handle, "deleted", 7, buffer.data(), 8, &size, nullptr) == QS_ABSENT &&
             qs_get_first(handle, keys.data(), 3, &position, buffer.data(), 8, &size, nullptr) ==
                 QS_FOUND &&
             qs_get_many(handle, keys.data(), 3, values.data(), buffer.data(), 8, &size, nullptr) ==
                 QS_OK;
    };
    all_are_right();  // The dynamic linker does its work.
    // From here on, the kernel kills the process for any call but read, write and this exit.
    const bool right = prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0 && all_are_right();
    syscall(SYS_exit, right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Attached, AMissWouldBlockUntilTheNodeHasAdmittedTheKey) {
  AttachedRoot root({.hot_table_bytes = 64 << 10});
  Batch batch;
  for (int i = 0; i < 1000; ++i) batch.Put(Key("k", i), RandomBytes(500, i));
  Must(root.store->Write(batch));
  const AttachedReader reader = Attach(root.address);
  const std::string cold = Key("k", 999);
  EXPECT_EQ(Try(reader, "none"), Tried::kAbsent);
  ASSERT_EQ(Try(reader, cold), Tried::kWouldBlock);
  EXPECT_TRUE(Eventually([&] { return reader.Get(cold) && Try(reader, cold) == Tried::kFound; }));
}

TEST(Attached, HitsKeepAKeyInMemory) {
  AttachedRoot root({.hot_table_bytes = 64 << 10});
  Batch batch;
  for (int i = 0; i < 1000; ++i) batch.Put(Key("k", i), RandomBytes(500, i));
  Must(root.store->Write(batch));
  Must(root.store->Compact());
  const AttachedReader reader = Attach(root.address);
  const std::string read = Key("k", 0);
  const std::string unread = Key("k", 1);
  // The node has taken the sample once it has published its freshness twice.
  for (int ticks = 0; ticks < 3; ++ticks) {
    ASSERT_EQ(Try(reader, read), Tried::kFound);
    int64_t oldest = 0;
    ASSERT_TRUE(Eventually([&] {
      const int64_t age = reader.position().age_ms;
      return age < std::exchange(oldest, age);
    }));
  }
  // Keys that are read once replace only those that nobody has read.
  for (int i = 500; i < 700; ++i) Must(root.store->Get(Key("k", i)));
  EXPECT_EQ(Try(reader, unread), Tried::kWouldBlock);
  EXPECT_EQ(Try(reader, read), Tried::kFound);
}

TEST(Attached, WaitsForAnIndex) {
  AttachedRoot root;
  const AttachedReader reader = Attach(root.address);
  EXPECT_EQ(CodeOf([&] { reader.WaitFor(1, milliseconds(0)); }), QS_TIMEOUT);
  EXPECT_THAT(qs_last_error(), HasSubstr("waited for index 1, but the node is at 0"));
  auto waiting =
      std::async(std::launch::async, [&] { return qs_wait_for(reader.handle(), 2, -1); });
  Put(*root.store, "k", "1");
  Put(*root.store, "k", "2");
  EXPECT_EQ(waiting.get(), QS_OK);
  const qs_position position = reader.position();
  EXPECT_EQ(position.index, 2);
  EXPECT_EQ(position.generation, root.store->position().generation);
  EXPECT_TRUE(position.ready && position.in_memory);
}

TEST(Attached, ALiveRootMeetsEvenAMaxAgeOfZero) {
  AttachedRoot root;
  Put(*root.store, "k", "v");
  AttachedReader reader = Attach(root.address);
  reader.SetMaxAge(milliseconds(0));
  EXPECT_TRUE(Eventually([&] { return CodeOf([&] { reader.Get("k"); }) == QS_OK; }));
}

TEST(Attached, EachDatabaseHasItsOwnMapping) {
  AttachedRoot one;
  AttachedRoot two;
  one.server.reset();
  two.server.reset();
  Put(*one.store, "k", "one");
  Put(*two.store, "k", "two");
  const auto server = Must(AttachServer::Start(
      {.listen = one.address}, {{"one", one.store.get()}, {"two", two.store.get()}}));
  EXPECT_EQ(AttachedReader(one.address, "one").Get("k"), "one");
  EXPECT_EQ(AttachedReader(one.address, "two").Get("k"), "two");
  EXPECT_EQ(CodeOf([&] { AttachedReader(one.address, "three"); }), QS_INVALID);
  EXPECT_THAT(qs_last_error(), HasSubstr("no database \"three\""));
}

TEST(Attached, MistakesAreNamed) {
  AttachedRoot root;
  EXPECT_EQ(CodeOf([&] { AttachedReader("localhost:7400"); }), QS_INVALID);
  EXPECT_EQ(CodeOf([&] { AttachedReader("unix:/" + std::string(200, 'x')); }), QS_INVALID);
  EXPECT_EQ(CodeOf([&] { AttachedReader(root.address + "2"); }), QS_UNAVAILABLE);
  EXPECT_THAT(qs_last_error(), HasSubstr("No such file"));
  const AttachedReader reader = Attach(root.address);
  EXPECT_EQ(qs_set_option(reader.handle(), "timeout", 1), QS_INVALID);
  EXPECT_EQ(qs_get(reader.handle(), nullptr, 1, nullptr, 0, nullptr, nullptr), QS_INVALID);
  EXPECT_EQ(CodeOf([&] { reader.MultiGet(std::vector<std::string_view>(QS_MAX_KEYS + 1, "k")); }),
            QS_INVALID);

  const auto plain = Must(Store::Open({.dir = root.dir / "plain"}));
  EXPECT_THAT(AttachServer::Start({.listen = root.address + "2"}, *plain),
              FailsWith(HasSubstr("attachable")));
  EXPECT_THAT(AttachServer::Start({.listen = root.address + "2"}, *root.store),
              FailsWith(HasSubstr("already")));
  EXPECT_THAT(AttachServer::Start({.listen = "127.0.0.1:0"}, *root.store),
              FailsWith(HasSubstr("unix:PATH")));
}

TEST(Attached, TheSocketHasTheModeAndGroupThatWereAskedFor) {
  AttachedRoot root;
  struct stat socket {};
  ASSERT_EQ(stat((root.dir / "attach").c_str(), &socket), 0);
  EXPECT_EQ(socket.st_mode & ALLPERMS, 0600);
  root.server.reset();
  const gid_t group = geteuid() == 0 ? 4321 : getegid();
  const auto start = [&](SocketAccess access) {
    return AttachServer::Start({.listen = root.address, .socket = std::move(access)}, *root.store);
  };
  EXPECT_THAT(start({0660, "no such group"}), FailsWith(HasSubstr("there is no group")));
  EXPECT_THAT(start({660}), FailsWith(HasSubstr("octal")));
  const auto server = Must(start({0660, std::to_string(group)}));
  ASSERT_EQ(stat((root.dir / "attach").c_str(), &socket), 0);
  EXPECT_EQ(socket.st_mode & ALLPERMS, 0660);
  EXPECT_EQ(socket.st_gid, group);
}

}  // namespace
}  // namespace qs::test
