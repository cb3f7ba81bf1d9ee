// The program's entry point.
#include <exception>
#include <string>
#include <vector>

#include "cli/command_line.h"
#include "util/io.h"
#include "util/status.h"

namespace qs::program {
namespace {

Outcome Main(int argc, char** argv) {
  try {
    CommandLine line;
    AddCommands(line);
    QS_ASSIGN_OR_RETURN(const Exit exit, line.Run(std::vector<std::string>(argv + 1, argv + argc)));
    QS_RETURN_IF_ERROR(Flush());
    return exit;
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace
}  // namespace qs::program

int main(int argc, char** argv) {
  const qs::program::Outcome outcome = qs::program::Main(argc, argv);
  if (outcome.ok()) return static_cast<int>(*outcome);
  qs::program::Note("qs: " + qs::program::Message(outcome.status()));
  return qs::program::kErrorExit;
}
