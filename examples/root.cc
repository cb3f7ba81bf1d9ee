// A root that holds the Public Suffix List and serves it to followers. Each line of standard input
// is one more rule to add. It stops at the end of its input.
#include <fstream>
#include <iostream>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "or_exit.h"
#include "qs/server.h"
#include "qs/store.h"

namespace {

// A key is a rule, such as "co.uk", "*.ck" or "!www.ck". Its value is the comment above it, which
// says whose rule it is.
absl::StatusOr<qs::Batch> ReadRules(const std::string& path) {
  std::ifstream file(path);
  qs::Batch batch;
  std::string comment;
  bool in_comment = false;
  for (std::string text; std::getline(file, text);) {
    absl::string_view line = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
    const bool is_comment = absl::ConsumePrefix(&line, "//");
    if (is_comment) {
      if (!in_comment) comment.clear();
      comment += std::string(absl::StripAsciiWhitespace(line)) + '\n';
    } else if (!line.empty()) {
      batch.Put(std::string(line.substr(0, line.find_first_of(" \t"))), comment);
    }
    in_comment = is_comment;
  }
  if (batch.operations().empty()) return absl::NotFoundError("cannot read rules from " + path);
  return batch;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: example_root DIR LISTEN TOKEN_FILE PUBLIC_SUFFIX_LIST\n";
    return 2;
  }
  const auto store = OrExit(qs::Store::Open({.dir = argv[1]}));
  const qs::Batch rules = OrExit(ReadRules(argv[4]));
  OrExit(store->Write(rules));

  const auto server =
      OrExit(qs::Server::Start({.listen = argv[2], .security = {.token_file = argv[3]}}, *store));
  std::cout << server->address() << " serves " << rules.operations().size() << " rules"
            << std::endl;

  for (std::string rule; std::cin >> rule;) {
    const absl::Time start = absl::Now();
    const qs::Index index = OrExit(store->Write(qs::Batch().Put(rule, "added by example_root\n")));
    std::cout << "index " << index << " begun at " << absl::ToUnixMicros(start) << std::endl;
  }
}
