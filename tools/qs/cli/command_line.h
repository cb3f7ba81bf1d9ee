// Parsing the command line, and running the command that it names.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/options.h"
#include "cli/target.h"

namespace qs::program {

class CommandLine {
 public:
  CommandLine();

  CLI::App& Add(const std::string& name, const std::string& summary, const std::string& example);

  // Gives `command` the flags that choose a database, and returns the arguments for `run`.
  template <typename Args>
  Args& Bind(CLI::App& command, Outcome (*run)(const Target&, const Args&)) {
    AddTarget(command);
    const auto args = std::make_shared<Args>();
    BindTarget(command, [run, args](const Target& target) { return run(target, *args); });
    return *args;
  }
  // For a command that adds its own flags to `target()`.
  void BindTarget(CLI::App& command, std::function<Outcome(const Target&)> run);
  // For one that works on no database.
  void BindAction(const CLI::App& command, std::function<Outcome()> run);

  void AddDatabaseName(CLI::App& command);
  // For a command that writes.
  void AddMessage(CLI::App& command);

  Target& target() { return target_; }
  Variables& variables() { return variables_; }

  Outcome Run(std::vector<std::string> words);

 private:
  void AddTarget(CLI::App& command);

  CLI::App app_{"A replicated, read-mostly key-value store.", "qs"};
  std::map<const CLI::App*, std::function<Outcome()>> actions_;
  Variables variables_;
  Target target_;
};

// Adds every command, with its flags.
void AddCommands(CommandLine& line);

}  // namespace qs::program
