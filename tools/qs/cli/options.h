// How the command line reads options and their variables. Few files include it, since CLI11
// compiles slowly.
#pragma once

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

// CLI11's own conversions would read 010 as octal and -1 as the largest index.
template <typename Member, typename Value>
CLI::Option* AddParsed(CLI::App& command, const std::string& name, Member& member,
                       absl::StatusOr<Value> (*parse)(std::string_view), const std::string& help) {
  return command.add_option_function<std::string>(
      name,
      [&member, name, parse](const std::string& text) {
        const absl::StatusOr<Value> value = parse(text);
        if (!value.ok()) throw CLI::ValidationError(name, Message(value.status()));
        member = *value;
      },
      help);
}

template <typename Member>
CLI::Option* AddNumber(CLI::App& command, const std::string& name, Member& member,
                       const std::string& help) {
  return AddParsed(command, name, member, ParseCount, help)->type_name("N");
}

void AddTime(CLI::App& command, const std::string& name, absl::Duration& member,
             const std::string& help);
CLI::Option* AddText(CLI::App& command, const std::string& name, std::string& member,
                     const std::string& placeholder, const std::string& help);
void AddRequired(CLI::App& command, const std::string& name, std::string& member,
                 const std::string& help);

// A positional argument that takes all the remaining words, each exactly as it is.
CLI::Option* AddWords(CLI::App& command, const std::string& name, std::vector<std::string>& member,
                      const std::string& help);

// A check for an option's value.
std::string RefuseEmpty(const std::string& text);

// CLI11 gives an option with no value the next word, so an empty shell variable would turn
// `--db= --dry-run` or `--db --dry-run` into a real run. Call it before parsing `words`.
absl::Status SeparateValues(const CLI::App& command, std::vector<std::string>& words);

// The environment variables that stand in for flags, in every command. CLI11's envname would also
// apply those of the commands that were not chosen, over the flags of the one that was.
class Variables {
 public:
  // Also names the variable in the option's help.
  CLI::Option* Add(CLI::Option* option, const std::string& variable);

  // Call it once `command` is parsed. An option takes its variable's value unless that is empty, or
  // the command line gave the option or one that excludes it.
  absl::Status Apply(CLI::App& command);
  bool Supplied(const CLI::Option* option) const { return supplied_.contains(option); }

 private:
  std::map<const CLI::Option*, std::string> names_;
  std::set<const CLI::Option*> supplied_;
};

// Shows an option's value, without CLI11's notes on types and exclusions.
class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() { column_width(28); }

  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_positional() ? "" : " " + option->get_type_name();
  }
  // CLI11 would show the count that AddWords gives it.
  std::string make_option_usage(const CLI::Option* option) const override {
    if (option->get_expected_min() <= 1) return CLI::Formatter::make_option_usage(option);
    return make_option_name(option, /*is_positional=*/true) + "...";
  }
};

}  // namespace qs::program
