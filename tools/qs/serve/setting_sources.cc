#include "serve/setting_sources.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <sstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "qs/security.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"
#include "yaml-cpp/eventhandler.h"
#include "yaml-cpp/yaml.h"

namespace qs::program {
namespace {

constexpr size_t kMaxConfigBytes = size_t{1} << 20;
constexpr size_t kMaxListItems = 1000;

// "Token_File" and "TOKEN_FILE" are "token-file".
std::string Canonical(std::string_view name) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(Absl(name), {{"_", "-"}}));
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// The setting that `name` may be a slip for: one spelt almost alike, or with the same first word.
const Setting* Resembling(std::string_view name) {
  const auto first_word = [](std::string_view text) { return text.substr(0, text.find('-')); };
  const Setting* nearest = nullptr;
  size_t least = std::string_view::npos;
  for (const Setting& setting : SettingTable()) {
    const size_t distance = EditDistance(name.substr(0, 100), setting.name);
    const bool alike = distance <= (setting.name.size() > 4 ? 2 : 1) ||
                       first_word(name) == first_word(setting.name);
    if (alike && distance < least) {
      nearest = &setting;
      least = distance;
    }
  }
  return nearest;
}

// For a Service named qs-http, Kubernetes sets QS_HTTP_SERVICE_HOST, QS_HTTP_SERVICE_PORT[_NAME],
// QS_HTTP_PORT=tcp://ADDR and QS_HTTP_PORT_80_TCP[_FIELD]. QS_HTTP_PORT=80 is somebody's slip.
bool IsServiceLink(const std::string& name, const std::string& value) {
  const auto has = [text = name + "_"](const char* part) { return absl::StrContains(text, part); };
  return has("_SERVICE_HOST_") || has("_SERVICE_PORT_") ||
         (has("_PORT_") &&
          (has("_TCP_") || has("_UDP_") || has("_SCTP_") || absl::StrContains(value, "://")));
}

// The parser reports these faults obscurely, and an editor does not show them.
std::string SpacingHint(const std::vector<std::string>& lines) {
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].starts_with('\t')) return fmt::format("; line {} is indented with a tab", i + 1);
    if (lines[i].find("\u00a0") != std::string::npos) {
      return fmt::format("; line {} has a no-break space", i + 1);
    }
  }
  return "";
}

// At a token that can start nothing, such as a stray comma, yaml-cpp finds empty documents without
// end. This throws when a document starts where the one before it did.
class ProgressCheck final : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "a stray comma or other mark");
    }
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t,
                const std::string&) override {}
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                  YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

 private:
  int start_ = -1;
};

std::vector<YAML::Node> LoadDocuments(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  for (ProgressCheck check; parser.HandleNextDocument(check);) {
  }
  return YAML::LoadAll(text);
}

class ConfigReader {
 public:
  explicit ConfigReader(std::string path) : path_(std::move(path)) {}

  absl::StatusOr<ConfigFile> Read() {
    QS_ASSIGN_OR_RETURN(const auto input, Input::Open(path_));
    std::vector<std::string> lines;
    while (true) {
      QS_ASSIGN_OR_RETURN(const std::string_view line, input->ReadLine(kMaxConfigBytes));
      if (line.empty()) break;
      if (input->bytes_read() > kMaxConfigBytes) {
        return Invalid("{} is larger than {}", path_, ExactSize(kMaxConfigBytes));
      }
      lines.emplace_back(line.substr(0, line.find_first_of("\r\n")));
    }
    try {
      for (const YAML::Node& document : LoadDocuments(absl::StrJoin(lines, "\n"))) {
        QS_RETURN_IF_ERROR(ReadSection(document, file_.top));
      }
    } catch (const YAML::Exception& error) {
      return input->ErrorAt(error.mark.line + 1,
                            fmt::format("bad YAML: {}{}", error.msg, SpacingHint(lines)));
    }
    if (!file_.databases.empty() && file_.top.contains(FindSetting("db"))) {
      return Invalid("{}: db and databases contradict each other; keep one", path_);
    }
    return file_;
  }

 private:
  std::string Place(const YAML::Node& node) const {
    return fmt::format("{}, line {}", path_, node.Mark().line + 1);
  }

  absl::Status ReadSection(const YAML::Node& section, Layer& layer) {
    if (section.IsNull()) return absl::OkStatus();
    if (!section.IsMap()) return Invalid("{}: expected lines such as role: root", Place(section));
    const bool top = &layer == &file_.top;
    for (const auto& entry : section) {
      const std::string name = Canonical(entry.first.Scalar());
      const std::string origin = fmt::format("{}: {}", Place(entry.first), entry.first.Scalar());
      if (top && name == "databases") {
        if (std::exchange(has_databases_, true)) return Invalid("{}: given twice", origin);
        QS_RETURN_IF_ERROR(ReadDatabases(entry.second, origin));
        continue;
      }
      const Setting* setting = FindSetting(name);
      if (setting == nullptr) {
        const Setting* meant = Resembling(name);
        return Invalid("{}: unknown setting{}", origin,
                       meant != nullptr ? fmt::format("; did you mean {}?", meant->name) : "");
      }
      if (!top && setting->of_process()) {
        return Invalid("{}: this is a setting of the process; move it to the top level", origin);
      }
      if (layer.contains(setting)) return Invalid("{}: given twice", origin);
      QS_ASSIGN_OR_RETURN(layer[setting], ReadValues(entry.second, origin));
    }
    return absl::OkStatus();
  }

  static absl::StatusOr<Given> ReadValues(const YAML::Node& node, const std::string& origin) {
    if (node.IsScalar()) return Given{{node.Scalar()}, origin};
    if (!node.IsSequence()) return Invalid("{}: expected a value", origin);
    if (node.size() > kMaxListItems) return Invalid("{}: over {} items", origin, kMaxListItems);
    Given given = {.values = {}, .origin = origin};
    for (const YAML::Node& item : node) {
      if (!item.IsScalar()) return Invalid("{}: expected a list of plain values", origin);
      given.values.push_back(item.Scalar());
    }
    return given;
  }

  absl::Status ReadDatabases(const YAML::Node& databases, const std::string& origin) {
    if (!databases.IsMap() || databases.size() == 0 || databases.size() > kMaxListItems) {
      return Invalid("{}: expected 1 to {} names, each with its settings indented below it", origin,
                     kMaxListItems);
    }
    for (const auto& entry : databases) {
      const std::string& name = entry.first.Scalar();
      QS_RETURN_IF_ERROR(Within(Place(entry.first), ValidateDatabaseName(name)));
      if (file_.databases.contains(name)) {
        return Invalid("{}: the database {} is given twice", Place(entry.first), name);
      }
      QS_RETURN_IF_ERROR(ReadSection(entry.second, file_.databases[name]));
    }
    return absl::OkStatus();
  }

  std::string path_;
  ConfigFile file_;
  bool has_databases_ = false;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> CheckEnvironment() {
  std::vector<std::string> warnings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    const auto& [name, value] = variable;
    if (!name.starts_with("QS_") || value.empty() || IsServiceLink(name, value)) continue;
    if (name == "QS_CONFIG" || name == "QS_SERVER") continue;  // Ours, though not settings.
    const Setting* meant = Resembling(Canonical(name.substr(3)));
    if (meant == nullptr) {
      warnings.push_back(name + " is not a setting, and is ignored");
    } else if (meant->EnvironmentName() != name) {
      return Invalid("{}: unknown setting; did you mean {}?", name, meant->EnvironmentName());
    }
  }
  return warnings;
}

absl::StatusOr<ConfigFile> ReadConfigFile(const std::string& path) {
  return ConfigReader(path).Read();
}

}  // namespace qs::program
