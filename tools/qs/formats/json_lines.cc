#include "formats/json_lines.h"

#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "formats/json.h"
#include "formats/json_parser.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// Picks the key and value out of one line without building a document, so nesting costs nothing.
class LineParser final : public Json::json_sax_t {
 public:
  LineParser(std::string_view line, const Columns& columns)
      : line_(line), key_{.name = columns.key}, value_{.name = columns.value} {}

  absl::StatusOr<Record> Parse() {
    if (!ParseJsonEvents(line_, read_, *this)) return error_;
    for (const Field* field : {&key_, &value_}) {
      if (!field->bytes) {
        return Invalid("the object has no {} or {}; name another field with --{}-column",
                       Quote(field->name), Quote(fmt::format("{}{}", field->name, kBase64Suffix)),
                       field == &key_ ? "key" : "value");
      }
    }
    Record record = {.key = std::move(*key_.bytes), .value = std::move(*value_.bytes)};
    if (expires_.bytes) {
      const absl::StatusOr<absl::Time> expires = ParseTimestamp(*expires_.bytes);
      QS_RETURN_IF_ERROR(Within(kExpiresField, expires.status()));
      record.expires = *expires;
    }
    return record;
  }

  bool has_other_fields() const { return has_other_fields_; }

  bool key(std::string& name) override {
    if (depth_ != 1) return true;
    std::string_view stem = name;
    base64_ = FieldNamed(stem) == nullptr && stem.size() > kBase64Suffix.size() &&
              EqualsIgnoreCase(stem.substr(stem.size() - kBase64Suffix.size()), kBase64Suffix);
    if (base64_) stem.remove_suffix(kBase64Suffix.size());
    field_ = FieldNamed(stem);
    has_other_fields_ |= field_ == nullptr;
    after_name_ = read_;
    return field_ == nullptr || !field_->bytes || Fail("is given twice");
  }

  bool string(std::string& text) override {
    if (!AtWantedField()) return true;
    if (base64_)
      return absl::Base64Unescape(text, &field_->bytes.emplace()) || Fail("is not base64");
    field_->bytes = std::move(text);
    return true;
  }

  bool null() override {
    return !AtWantedField() || field_ == &expires_ || Fail("is null; write \"\" for no bytes");
  }
  bool boolean(bool) override { return TakeSpelling(); }
  bool number_integer(Json::number_integer_t) override { return TakeNumber(); }
  bool number_unsigned(Json::number_unsigned_t) override { return TakeNumber(); }
  bool number_float(Json::number_float_t, const std::string&) override { return TakeNumber(); }
  bool binary(Json::binary_t&) override { return true; }  // JSON text has none.
  bool start_object(size_t) override { return ++depth_ > 0; }
  bool start_array(size_t) override { return ++depth_ > 0; }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool parse_error(size_t column, const std::string&, const Json::exception& error) override {
    error_ = Invalid("bad JSON at column {}: {}{}", column, JsonErrorCause(error),
                     column > line_.size() ? "; each object must be whole on one line" : "");
    return false;
  }

 private:
  struct Field {
    std::string_view name;
    std::optional<std::string> bytes = {};
  };

  Field* FieldNamed(std::string_view name) {
    if (EqualsIgnoreCase(name, key_.name)) return &key_;
    if (EqualsIgnoreCase(name, value_.name)) return &value_;
    return name == expires_.name ? &expires_ : nullptr;
  }

  bool AtWantedField() const { return depth_ == 1 && field_ != nullptr; }

  bool Leave() {
    --depth_;
    return TakeSpelling();
  }

  // The parser finds the end of a number by reading one character past it.
  bool TakeNumber() { return TakeSpelling(/*overrun=*/1); }

  bool TakeSpelling(size_t overrun = 0) {
    if (!AtWantedField()) return true;
    if (base64_ || (field_ == &key_ && overrun == 0)) return Fail("is not a string");
    const std::string_view text(after_name_, read_ - overrun - after_name_);
    field_->bytes = Trim(text.substr(text.find(':') + 1));
    return true;
  }

  bool Fail(std::string_view what) {
    error_ = Invalid("the {} {}",
                     field_ == &key_     ? "key"
                     : field_ == &value_ ? "value"
                                         : "expiry",
                     what);
    return false;
  }

  std::string_view line_;
  const char* read_ = nullptr;
  Field key_;
  Field value_;
  Field expires_ = {.name = kExpiresField};
  size_t depth_ = 0;
  Field* field_ = nullptr;  // The one that the last top-level name chose.
  bool base64_ = false;
  bool has_other_fields_ = false;
  const char* after_name_ = nullptr;
  absl::Status error_;
};

}  // namespace

absl::StatusOr<Record> ParseJsonRecord(std::string_view text, const Columns& columns) {
  if (text.starts_with('[')) return Invalid("this is a JSON array, not one object a line");
  if (!text.starts_with('{')) return Invalid("expected a JSON object but found {}", Quote(text));
  return LineParser(text, columns).Parse();
}

bool HasOtherFields(std::string_view text, const Columns& columns) {
  LineParser parser(text, columns);
  return parser.Parse().ok() && parser.has_other_fields();
}

absl::Status ReadJsonLines(Input& input, const Columns& columns, const RecordVisitor& visit) {
  while (true) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, input.ReadLine(kMaxLineBytes));
    if (line.empty()) return absl::OkStatus();
    if (Trim(line).empty()) continue;
    absl::StatusOr<Record> record = ParseJsonRecord(Trim(WithoutByteOrderMark(line)), columns);
    if (!record.ok()) return input.ErrorAt(input.line(), Message(record.status()));
    record->line = input.line();
    QS_RETURN_IF_ERROR(visit(*std::move(record)));
  }
}

}  // namespace qs::program
