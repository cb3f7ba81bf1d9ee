#include "util/log.h"

#include <array>
#include <memory>
#include <string>

#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "util/text.h"

namespace qs::program {
namespace {

spdlog::logger& Sink() {
  // Never destroyed: the library's threads may log while the process exits.
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger("qs", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %v", spdlog::pattern_time_type::utc);
    return made;
  }();
  return *logger;
}

}  // namespace

void SetLogLevel(std::string_view level) {
  Sink().set_level(spdlog::level::from_str(std::string(level)));
}

void Log(LogLevel level, std::string_view message) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  const spdlog::level::level_enum chosen = kLevels.at(static_cast<size_t>(level));
  if (Sink().should_log(chosen)) Sink().log(chosen, spdlog::string_view_t(OneLine(message)));
}

}  // namespace qs::program
