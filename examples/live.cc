// Keeps rate limits, one key for each customer, parsed and ready for every request. The reader here
// is a Store; a Replica, Proxy or Client works the same way.
#include "qs/live.h"

#include <iostream>
#include <map>
#include <string>

#include "absl/strings/numbers.h"
#include "or_exit.h"
#include "qs/store.h"

namespace {

constexpr char kPrefix[] = "limit/";

using Limits = std::map<std::string, int>;

absl::StatusOr<Limits> ParseLimits(const qs::LiveContents& contents) {
  Limits limits;
  for (const auto& [key, value] : contents) {
    const std::string customer = key.substr(sizeof kPrefix - 1);
    if (!absl::SimpleAtoi(value, &limits[customer])) {
      return absl::InvalidArgumentError(key + " is not a number");
    }
  }
  return limits;
}

// Any number of threads may do this at once.
void HandleRequest(const qs::Live<Limits>& live, const std::string& customer) {
  const qs::Live<Limits>::Ref limits = live.Get();  // It does not change while it is held.
  const auto limit = limits->find(customer);
  std::cout << customer << " may make " << (limit == limits->end() ? 0 : limit->second) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: example_live DIR\n";
    return 2;
  }
  const auto store = OrExit(qs::Store::Open({.dir = argv[1]}));
  OrExit(store->Write(qs::Batch().Put("limit/acme", "100")));

  const auto report = [](qs::Index index, const absl::Status& error) {
    std::cout << "write " << index << " is ignored: " << error.message() << '\n';
  };
  const auto live =
      OrExit(qs::Live<Limits>::Open(*store, {.prefix = kPrefix, .on_error = report}, ParseLimits));
  OrExit(live->WaitUntilReady(absl::Seconds(30)));
  HandleRequest(*live, "acme");

  for (const char* value : {"lots", "250"}) {
    const qs::Index index = OrExit(store->Write(qs::Batch().Put("limit/acme", value)));
    live->WaitFor(index, absl::Seconds(30)).IgnoreError();  // A service would not wait.
    HandleRequest(*live, "acme");
  }
}
