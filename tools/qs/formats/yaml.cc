// This uses libyaml, since yaml-cpp forgets how a null was spelled and accepts a quote left open.
#include "formats/yaml.h"

#include <yaml.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "formats/document.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Kind = Value::Kind;

constexpr std::string_view kStandardTags = "tag:yaml.org,2002:";
constexpr const char* kNoBreakSpace = "\xc2\xa0";

std::string Text(const yaml_char_t* text) {
  return text == nullptr ? "" : reinterpret_cast<const char*>(text);
}

// The parser counts lines from 0, and puts what it finds at the end on a line after the last.
uint64_t LineOf(const Input& input, size_t parser_line) {
  return std::min<uint64_t>(parser_line + 1, input.line());
}

// Turns the parser's events into a Document.
class Builder {
 public:
  Builder(const Input& input, Document& document) : input_(input), document_(document) {}

  absl::Status Take(const yaml_event_t& event) {
    line_ = LineOf(input_, event.start_mark.line);
    const auto& data = event.data;
    switch (event.type) {
      case YAML_DOCUMENT_START_EVENT:
        at_top_ = true;
        return absl::OkStatus();
      case YAML_SCALAR_EVENT:
        return TakeScalar(event);
      case YAML_SEQUENCE_START_EVENT:
        return Add(Kind::kList, data.sequence_start.anchor, data.sequence_start.tag, "");
      case YAML_MAPPING_START_EVENT:
        return Add(Kind::kMapping, data.mapping_start.anchor, data.mapping_start.tag, "");
      case YAML_SEQUENCE_END_EVENT:
      case YAML_MAPPING_END_EVENT:
        return document_.Close().status();
      case YAML_ALIAS_EVENT:
        return TakeAlias(Text(data.alias.anchor));
      default:
        return absl::OkStatus();
    }
  }

 private:
  absl::Status TakeScalar(const yaml_event_t& event) {
    const auto& scalar = event.data.scalar;
    std::string text(reinterpret_cast<const char*>(scalar.value), scalar.length);
    if (at_top_ && text.empty()) return absl::OkStatus();  // An empty document, as after "---".
    if (Text(scalar.tag) == fmt::format("{}binary", kStandardTags) &&
        !absl::Base64Unescape(std::string(text), &text)) {
      return input_.ErrorAt(line_, "the !!binary value is not base64");
    }
    const bool plain = scalar.style == YAML_PLAIN_SCALAR_STYLE;
    // Such a line looks indented, but would give a name at the top level.
    if (plain && text.starts_with(kNoBreakSpace)) {
      return input_.ErrorAt(line_, "a no-break space is no space in YAML; replace it, or quote it");
    }
    const bool merge = plain && text == "<<";
    return Add(merge ? Kind::kMerge : Kind::kScalar, scalar.anchor, scalar.tag, std::move(text));
  }

  absl::Status TakeAlias(const std::string& name) {
    const auto anchor = anchors_.find(name);
    if (!at_top_ && anchor != anchors_.end()) return document_.AddAlias(*anchor->second, line_);
    return input_.ErrorAt(
        line_,
        fmt::format("{} is an alias with no anchor; if it is text, quote it", Quote("*" + name)));
  }

  absl::Status Add(Kind kind, const yaml_char_t* anchor, const yaml_char_t* tag, std::string text) {
    if (std::exchange(at_top_, false)) {
      if (document_.root() != nullptr) {
        return input_.ErrorAt(line_, "a second document starts; import each from its own file");
      }
      if (kind != Kind::kMapping) {
        return input_.ErrorAt(line_, "expected a mapping, with lines such as \"name: value\"");
      }
    }
    // Dropping a tag such as !include or !vault would store something else than was meant.
    if (tag != nullptr && !Text(tag).starts_with(kStandardTags)) {
      return input_.ErrorAt(
          line_, fmt::format("the tag {} is unknown; if it is text, quote it", Quote(Text(tag))));
    }
    QS_ASSIGN_OR_RETURN(const Value* value, document_.Add(kind, line_, std::move(text)));
    if (anchor != nullptr) anchors_[Text(anchor)] = value;
    return absl::OkStatus();
  }

  const Input& input_;
  Document& document_;
  std::unordered_map<std::string, const Value*> anchors_;
  uint64_t line_ = 0;
  bool at_top_ = false;  // The next value is a whole document.
};

// Names what an editor does not show, on the line of an error or the one before. Lines count from
// 0.
std::string_view Advice(std::string_view text, size_t error_line) {
  size_t number = 0;
  for (const absl::string_view line : absl::StrSplit(Absl(text), '\n')) {
    if (number > error_line) break;
    if (++number < error_line) continue;
    if (line.find('\t') < line.find_first_not_of(" \t")) return "; indent with spaces, not tabs";
    if (absl::StrContains(line, kNoBreakSpace)) return "; a no-break space is no space in YAML";
    if (absl::StartsWith(line, "```")) return "; remove the Markdown fence";
  }
  return "";
}

absl::Status SyntaxError(const Input& input, std::string_view text, const yaml_parser_t& parser) {
  // For a character that YAML forbids, the parser gives only an offset.
  const size_t line = parser.error == YAML_READER_ERROR
                          ? std::ranges::count(text.substr(0, parser.problem_offset), '\n')
                          : parser.problem_mark.line;
  std::string message = parser.problem != nullptr ? parser.problem : "out of memory";
  if (parser.context != nullptr) {
    message += fmt::format(", {} from line {}", parser.context, parser.context_mark.line + 1);
  }
  if (parser.error == YAML_SCANNER_ERROR) message += Advice(text, line);
  return input.ErrorAt(LineOf(input, line), "bad YAML: " + message);
}

}  // namespace

absl::Status ReadYaml(Input& input, const RecordVisitor& visit) {
  QS_ASSIGN_OR_RETURN(const std::string text, input.ReadText(kMaxDocumentBytes));
  yaml_parser_t parser;
  if (yaml_parser_initialize(&parser) == 0) return absl::ResourceExhaustedError("out of memory");
  const absl::Cleanup delete_parser = [&parser] { yaml_parser_delete(&parser); };
  yaml_parser_set_input_string(&parser, reinterpret_cast<const unsigned char*>(text.data()),
                               text.size());
  Document document(input, text.size());
  Builder builder(input, document);
  for (bool ended = false; !ended;) {
    yaml_event_t event;
    if (yaml_parser_parse(&parser, &event) == 0) return SyntaxError(input, text, parser);
    const absl::Cleanup delete_event = [&event] { yaml_event_delete(&event); };
    QS_RETURN_IF_ERROR(builder.Take(event));
    ended = event.type == YAML_STREAM_END_EVENT;
  }
  return document.root() == nullptr ? absl::OkStatus() : document.Flatten(visit);
}

}  // namespace qs::program
