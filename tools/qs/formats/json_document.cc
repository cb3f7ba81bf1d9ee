#include "formats/json_document.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/escaping.h"
#include "formats/document.h"
#include "formats/json.h"
#include "formats/json_lines.h"
#include "formats/json_parser.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Kind = Value::Kind;

// Turns the parser's events into a Document.
class Builder final : public Json::json_sax_t {
 public:
  Builder(const Input& input, std::string_view text, Document& document)
      : input_(input), text_(text), counted_(text.data()), document_(document) {}

  absl::Status Parse() { return ParseJsonEvents(text_, read_, *this) ? absl::OkStatus() : error_; }

  bool key(std::string& name) override { return Add(Kind::kScalar, std::move(name)); }
  bool string(std::string& text) override { return Add(Kind::kScalar, std::move(text)); }
  bool null() override { return Add(Kind::kNull, "null"); }
  bool boolean(bool value) override { return Add(Kind::kScalar, value ? "true" : "false"); }
  // The parser calls this only for a number with a minus sign.
  bool number_integer(Json::number_integer_t number) override {
    return Add(Kind::kScalar, number == 0 ? "-0" : std::to_string(number));
  }
  bool number_unsigned(Json::number_unsigned_t number) override {
    return Add(Kind::kScalar, std::to_string(number));
  }
  bool number_float(Json::number_float_t, const std::string& spelling) override {
    return Add(Kind::kScalar, spelling);
  }
  bool binary(Json::binary_t&) override { return true; }  // JSON text has none.
  bool start_object(size_t) override { return Add(Kind::kMapping, ""); }
  bool start_array(size_t) override { return Add(Kind::kList, ""); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view cause = JsonErrorCause(error);
    std::string_view advice;
    if (cause == "unexpected '{'; expected end of input") {
      advice = "; for one object a line, add --format jsonl";
    } else if (read_ != text_.data() && read_[-1] == '/') {
      advice = "; JSON has no comments";
    } else if (cause.starts_with("unexpected '}'") || cause.starts_with("unexpected ']'")) {
      advice = "; is there a comma too many?";
    }
    const std::string_view rest = text_.substr(std::max<ptrdiff_t>(read_ - text_.data() - 1, 0));
    const std::string_view place = Trim(rest.substr(0, std::min<size_t>(rest.find('\n'), 12)));
    error_ = input_.ErrorAt(
        Line(),
        fmt::format("bad JSON{}: {}{}", place.empty() ? "" : " at " + Quote(place), cause, advice));
    return false;
  }

 private:
  // Of the last byte that was read.
  uint64_t Line() {
    for (; read_ - counted_ > 1; ++counted_) line_ += *counted_ == '\n' ? 1 : 0;
    return line_;
  }

  bool Add(Kind kind, std::string text) {
    const absl::StatusOr<Value*> value = document_.Add(kind, Line(), std::move(text));
    if (value.ok() && !(*value)->is_scalar()) (*value)->spelling = {read_ - 1, read_};
    error_ = value.status();
    return value.ok();
  }

  bool Close() {
    const absl::StatusOr<Value*> value = document_.Close();
    if (value.ok()) (*value)->spelling = {(*value)->spelling.data(), read_};
    error_ = value.status();
    return value.ok();
  }

  const Input& input_;
  std::string_view text_;
  const char* read_ = nullptr;
  const char* counted_;  // The line ends before this are counted in `line_`.
  uint64_t line_ = 1;
  Document& document_;
  absl::Status error_;
};

Format ShapeOf(const Value& root) {
  if (const Value* header = root.Find("header"); header && header->Find("cluster_id")) {
    return Format::kEtcd;
  }
  if (root.kind != Kind::kList || root.children.empty()) return Format::kJson;
  const Value& first = *root.children[0];
  const bool consul = first.Find("key") && first.Find("value") && first.Find("flags");
  return consul ? Format::kConsul : Format::kJson;
}

// Both programs leave out an empty value, or write null for it.
absl::StatusOr<std::string> Decoded(const Input& input, const Value& entry, std::string_view name) {
  const Value* field = entry.Find(name);
  std::string bytes;
  if (field == nullptr || field->kind == Kind::kNull ||
      (field->is_scalar() && absl::Base64Unescape(field->text, &bytes))) {
    return bytes;
  }
  return input.ErrorAt(field->line, fmt::format("the {} is not base64", name));
}

bool IsSet(const Value& entry, std::string_view name) {
  const Value* field = entry.Find(name);
  return field != nullptr && field->text != "0";
}

absl::Status ReadConsul(const Input& input, const Value& root, const RecordVisitor& visit,
                        const NoteVisitor& note) {
  constexpr std::string_view kExpected =
      "expected what consul kv export prints: an array of "
      "objects with a key and a value";
  if (root.kind != Kind::kList) return input.ErrorAt(root.line, kExpected);
  uint64_t flagged = 0;
  for (const Value* entry : root.children) {
    const Value* key = entry->Find("key");
    if (key == nullptr || key->kind != Kind::kScalar || entry->Find("value") == nullptr) {
      return input.ErrorAt(entry->line, kExpected);
    }
    QS_ASSIGN_OR_RETURN(std::string value, Decoded(input, *entry, "value"));
    QS_RETURN_IF_ERROR(visit({key->text, std::move(value), entry->line}));
    flagged += IsSet(*entry, "flags") ? 1 : 0;
  }
  if (flagged > 0) note(fmt::format("Consul's flags on {} are not kept", Counted(flagged, "key")));
  return absl::OkStatus();
}

absl::Status ReadEtcd(const Input& input, const Value& root, const RecordVisitor& visit,
                      const NoteVisitor& note) {
  const Value none = {.kind = Kind::kList};
  const Value& entries = root.Find("kvs") != nullptr ? *root.Find("kvs") : none;
  if (root.Find("header") == nullptr || entries.kind != Kind::kList) {
    return input.ErrorAt(root.line, "expected what etcdctl get --write-out json prints");
  }
  if (const Value* count = root.Find("count");
      count != nullptr && count->text != std::to_string(entries.children.size())) {
    return input.ErrorAt(
        count->line, fmt::format("the file has {}, but etcd counted {}; get them with no --limit",
                                 Counted(entries.children.size(), "key"), Quote(count->text)));
  }
  uint64_t leased = 0;
  for (const Value* entry : entries.children) {
    QS_ASSIGN_OR_RETURN(std::string key, Decoded(input, *entry, "key"));
    QS_ASSIGN_OR_RETURN(std::string value, Decoded(input, *entry, "value"));
    QS_RETURN_IF_ERROR(visit({std::move(key), std::move(value), entry->line}));
    leased += IsSet(*entry, "lease") ? 1 : 0;
  }
  if (leased > 0) {
    note(fmt::format("{} with a lease in etcd will not expire here", Counted(leased, "key")));
  }
  return absl::OkStatus();
}

absl::Status ReadArray(const Input& input, const Value& root, const Columns& columns,
                       const RecordVisitor& visit) {
  for (const Value* entry : root.children) {
    if (entry->kind != Kind::kMapping) {
      return input.ErrorAt(entry->line, "expected an object with a key and a value");
    }
    absl::StatusOr<Record> record = ParseJsonRecord(entry->spelling, columns);
    if (!record.ok()) return input.ErrorAt(entry->line, Message(record.status()));
    record->line = entry->line;
    QS_RETURN_IF_ERROR(visit(*std::move(record)));
  }
  return absl::OkStatus();
}

// An export of Consul or etcd is also plain JSON, and read as that it would store base64.
absl::StatusOr<Format> Refine(const Input& input, const ChosenFormat& chosen, const Value& root,
                              const NoteVisitor& note) {
  const Format shape = ShapeOf(root);
  if (chosen.format != Format::kJson || shape == Format::kJson) return chosen.format;
  if (!chosen.given && FileNameMentions(input.name(), shape)) return shape;
  const std::string advice = fmt::format(
      "this looks like an export of {0}, whose values are base64; --format {0} decodes them",
      FormatName(shape));
  if (!chosen.given) return input.ErrorAt(root.line, advice + ", and --format json does not");
  note(advice);
  return Format::kJson;
}

}  // namespace

absl::Status ReadJsonDocument(Input& input, const ChosenFormat& chosen, const Columns& columns,
                              const RecordVisitor& visit, const NoteVisitor& note) {
  QS_ASSIGN_OR_RETURN(const std::string text, input.ReadText(kMaxDocumentBytes));
  Document document(input, text.size());
  QS_RETURN_IF_ERROR(Builder(input, text, document).Parse());
  const Value& root = *document.root();
  QS_ASSIGN_OR_RETURN(const Format format, Refine(input, chosen, root, note));
  if (format == Format::kConsul) return ReadConsul(input, root, visit, note);
  if (format == Format::kEtcd) return ReadEtcd(input, root, visit, note);
  if (root.kind == Kind::kList) return ReadArray(input, root, columns, visit);
  if (columns != Columns()) {
    return input.ErrorAt(root.line, "--key-column and --value-column need an array of records");
  }
  if (root.is_scalar()) return input.ErrorAt(root.line, "expected a JSON object or array");
  return document.Flatten(visit);
}

}  // namespace qs::program
