#include "cli/options.h"

#include <algorithm>
#include <cstdlib>

namespace qs::program {
namespace {

// The option of `command` that a word such as --db or --db=dns names, if any.
const CLI::Option* FindOption(const CLI::App& command, const std::string& word) {
  if (!word.starts_with("--")) return nullptr;
  return command.get_option_no_throw(word.substr(0, word.find('=')));
}

}  // namespace

void AddTime(CLI::App& command, const std::string& name, absl::Duration& member,
             const std::string& help) {
  AddParsed(command, name, member, ParseDuration, help)->type_name("TIME");
}

CLI::Option* AddText(CLI::App& command, const std::string& name, std::string& member,
                     const std::string& placeholder, const std::string& help) {
  return command.add_option(name, member, help)->type_name(placeholder);
}

void AddRequired(CLI::App& command, const std::string& name, std::string& member,
                 const std::string& help) {
  AddText(command, name, member, "", help)->required();
}

CLI::Option* AddWords(CLI::App& command, const std::string& name, std::vector<std::string>& member,
                      const std::string& help) {
  // CLI11 gives a positional more words while it has too few, or if it allows extra arguments. The
  // second way would also split a word such as [a,b] into a list. So this always has too few, which
  // `take_all` keeps from being an error.
  constexpr int kMoreThanCanBeGiven = 1'000'000;
  return command.add_option(name, member, help)
      ->type_name("")
      ->expected(kMoreThanCanBeGiven, /*value_max=*/-1)
      ->allow_extra_args(false)
      ->take_all();
}

std::string RefuseEmpty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

absl::Status SeparateValues(const CLI::App& command, std::vector<std::string>& words) {
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    // CLI11 would take it for the end of the command, and ignore it.
    if (*word == "++") return Invalid("write -- before the argument ++");
    const CLI::Option* option = FindOption(command, *word);
    if (option == nullptr || option->get_items_expected_max() == 0) continue;
    const size_t equals = word->find('=');
    if (equals == word->size() - 1) {
      word->pop_back();
      word = words.emplace(word + 1);
    } else if (equals == std::string::npos && word + 1 != words.end()) {
      if (FindOption(command, word[1]) != nullptr) {
        return Invalid("{0} needs a value before {1}; if that is the value, write {0}={1}", *word,
                       OneLine(word[1]));
      }
      ++word;
    }
  }
  return absl::OkStatus();
}

CLI::Option* Variables::Add(CLI::Option* option, const std::string& variable) {
  names_[option] = variable;
  return option->description(fmt::format("{} [{}]", option->get_description(), variable));
}

absl::Status Variables::Apply(CLI::App& command) {
  const auto is_flag_given = [this](const CLI::Option* option) {
    return option->count() > 0 && !Supplied(option);
  };
  for (CLI::Option* option : command.get_options()) {
    const auto name = names_.find(option);
    if (name == names_.end() || is_flag_given(option) ||
        std::ranges::any_of(option->get_excludes(), is_flag_given)) {
      continue;
    }
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread exists yet.
    const char* value = std::getenv(name->second.c_str());
    if (value == nullptr || *value == '\0') continue;
    supplied_.insert(option);
    try {
      option->add_result(std::string(value))->run_callback();
    } catch (const CLI::ParseError& error) {
      return Invalid("{}: {}", name->second, error.what());
    }
  }
  return absl::OkStatus();
}

}  // namespace qs::program
