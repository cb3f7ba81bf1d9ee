// Lets builds against different libraries take turns at one root, replica and proxy. Turn N checks
// all that the turns before it wrote, then writes more.
#include <cstdlib>
#include <exception>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "qs/qs.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

namespace qs::test {
namespace {

constexpr int kKeys = 6000;
constexpr Index kWritesPerTurn = 3;

void Require(bool condition, const std::string& fault) {
  if (!condition) Must(absl::InternalError(fault));
}

// The write at `index`. It also brings `contents` to that index.
Batch Changes(Index index, Contents& contents) {
  Batch batch;
  for (int number = 0; number < kKeys; ++number) {
    const std::string key = Key("key/", number);
    const uint64_t seed = index * kKeys + number;
    if ((number + index) % 7 == 0) {
      batch.Delete(key);
      contents.erase(key);
    } else if ((number + index) % 3 != 0) {
      // The root compresses the large values, and RocksDB the blocks of small ones.
      const size_t bytes = number % 100 == 0 ? 20'000 : number % 300;
      contents[key] = {absl::StrCat(index, Text(bytes, seed)), index};
      batch.Put(key, contents[key].value);
    }
  }
  return batch;
}

// `past` holds the contents at each index.
void CheckWhole(Node& node, const std::vector<Contents>& past) {
  const Role role = node.position().role;
  const auto fault = [role](const std::string& what) {
    return absl::StrCat("the ", std::string(RoleName(role)), " has the wrong ", what);
  };
  const auto entry_at = [&past](const std::string& key, Index index) {
    const auto found = past[index].find(key);
    return found == past[index].end() ? std::nullopt : std::optional(found->second);
  };
  const Index newest = past.size() - 1;
  Require(node.index() == newest, fault("index"));
  Require(Must(ScanAll(node)) == past.back(), fault("contents"));
  Require(Must(node.GetDigest()).keys == past.back().size(), fault("number of keys"));
  for (int number = 0; number < kKeys; ++number) {
    const std::string key = Key("key/", number);
    Require(Must(node.Get(key)) == entry_at(key, newest), fault(key));
    for (Index index = 1; role != Role::kProxy && index < newest; ++index) {
      Require(Must(node.GetAt(key, index)) == entry_at(key, index), fault("history of " + key));
    }
  }
}

void TakeTurn(const std::string& dir, Index turn) {
  std::vector<Contents> past(1);
  const auto next_write = [&past] {
    past.push_back(Contents(past.back()));
    return Changes(past.size() - 1, past.back());
  };
  while (past.size() <= turn * kWritesPerTurn) next_write();

  const auto root = Must(Store::Open({.dir = dir + "/root"}));
  if (turn > 0) {
    // With no upstream, so that nothing is mended over the network.
    CheckWhole(*root, past);
    CheckWhole(*Must(Replica::Open({.dir = dir + "/replica"})), past);
    CheckWhole(*Must(Proxy::Open({.dir = dir + "/proxy"})), past);
  }

  Must(root->Write(next_write()));
  const auto server = Must(Server::Start({.listen = "unix:" + dir + "/root.sock"}, *root));
  const std::vector upstreams = {server->address()};
  const auto replica = Must(Replica::Open({.dir = dir + "/replica", .upstreams = upstreams}));
  const auto proxy = Must(Proxy::Open({.dir = dir + "/proxy", .upstreams = upstreams}));
  const std::vector<Node*> nodes = {root.get(), replica.get(), proxy.get()};
  const auto catch_up = [&] {
    for (Node* node : nodes) Must(node->WaitFor(root->index(), kPatience));
  };

  // Leaves each kind of file: a snapshot's tables, compacted tables and a write-ahead log.
  catch_up();
  Must(root->Write(next_write()));
  catch_up();
  Must(root->Compact());
  if (turn > 0) {
    Must(replica->Compact());
    Must(proxy->Compact());
  }
  Must(root->Write(next_write()));
  catch_up();
  for (Node* node : nodes) {
    Require(turn == 0 || Must(node->Stats()).snapshots_loaded == 0, "a follower began again");
  }
  std::_Exit(EXIT_SUCCESS);  // Closing would flush the write-ahead log.
}

}  // namespace
}  // namespace qs::test

int main(int argc, char** argv) {
  qs::Index turn = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[2], &turn)) {
    std::cerr << "usage: qs_interop DIR TURN\n";
    return 2;
  }
  try {
    qs::test::TakeTurn(argv[1], turn);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
