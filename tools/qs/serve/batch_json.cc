#include "serve/batch_json.h"

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>

#include "absl/strings/escaping.h"
#include "nlohmann/json.hpp"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Json = nlohmann::json;
using Scalar = std::variant<std::string, uint64_t>;

// The fields of one operation or condition. Each is removed as it is taken.
class Fields {
 public:
  absl::Status Add(const std::string& name, Scalar value) {
    constexpr size_t kMostFields = 8;
    if (fields_.size() == kMostFields) return Invalid("it has too many fields");
    if (fields_.emplace(name, std::move(value)).second) return absl::OkStatus();
    return Invalid("{} is given twice", Quote(name));
  }

  bool Has(const std::string& name) const { return fields_.contains(name); }

  template <typename T>
  absl::StatusOr<T> Take(const std::string& name) {
    const auto field = fields_.extract(name);
    if (field.empty()) return Invalid("it has no {}", name);
    if (T* value = std::get_if<T>(&field.mapped())) return std::move(*value);
    return Invalid("{} must be a {}", name, std::is_integral_v<T> ? "number" : "string");
  }

  // From NAME or NAME_base64.
  absl::StatusOr<std::string> TakeBytes(const std::string& name) {
    const std::string encoded_name = name + "_base64";
    if (!Has(encoded_name)) return Take<std::string>(name);
    QS_ASSIGN_OR_RETURN(const std::string encoded, Take<std::string>(encoded_name));
    if (std::string bytes; absl::Base64Unescape(encoded, &bytes)) return bytes;
    return Invalid("{} is not base64", encoded_name);
  }

  absl::Status CheckAllTaken() const {
    if (fields_.empty()) return absl::OkStatus();
    return Invalid("the field {} does not belong here", Quote(fields_.begin()->first));
  }

 private:
  std::map<std::string, Scalar> fields_;
};

absl::Status AddOperation(Fields& fields, Batch& batch) {
  QS_ASSIGN_OR_RETURN(const std::string op, fields.Take<std::string>("op"));
  if (op != "put" && op != "delete" && op != "delete_prefix") {
    return Invalid("op is {}, not put, delete or delete_prefix", Quote(op));
  }
  QS_ASSIGN_OR_RETURN(const std::string key,
                      fields.TakeBytes(op == "delete_prefix" ? "prefix" : "key"));
  if (op == "delete_prefix") {
    // An unset variable in a script must not delete the whole database.
    if (key.empty()) return Invalid("prefix is empty");
    batch.DeletePrefix(key);
  } else if (op == "delete") {
    batch.Delete(key);
  } else {
    QS_ASSIGN_OR_RETURN(const std::string value, fields.TakeBytes("value"));
    if (!fields.Has("ttl")) {
      batch.Put(key, value);
      return absl::OkStatus();
    }
    QS_ASSIGN_OR_RETURN(const std::string ttl_text, fields.Take<std::string>("ttl"));
    QS_ASSIGN_OR_RETURN(const absl::Duration ttl, ParseDuration(ttl_text));
    batch.Put(key, value, ttl);
  }
  return absl::OkStatus();
}

absl::Status AddCondition(Fields& fields, Batch& batch) {
  const bool of_prefix = fields.Has("prefix") || fields.Has("prefix_base64");
  QS_ASSIGN_OR_RETURN(const std::string key, fields.TakeBytes(of_prefix ? "prefix" : "key"));
  QS_ASSIGN_OR_RETURN(const Index index,
                      fields.Take<uint64_t>(of_prefix ? "unchanged_since" : "index"));
  of_prefix ? batch.RequireUnchanged(key, index) : batch.RequireIndex(key, index);
  return absl::OkStatus();
}

// Builds no document, and stops at the first thing that is out of place, so that memory stays in
// proportion to the batch.
class BatchParser final : public Json::json_sax_t {
 public:
  absl::StatusOr<Batch> Parse(std::string_view json) {
    if (!Json::sax_parse(json, this)) return error_;
    if (batch_.operations().empty() && batch_.prefix_deletes().empty()) {
      return Invalid("the batch has no operations");
    }
    return std::move(batch_);
  }

  bool start_object(size_t) override {
    if (level_ == kOutside) {
      level_ = kInBatch;
    } else if (level_ == kInList) {
      level_ = kInItem;
    } else {
      return Unexpected();
    }
    return true;
  }

  bool end_object() override {
    if (level_ != kInItem) return true;
    const absl::Status added =
        section_ == "operations" ? AddOperation(fields_, batch_) : AddCondition(fields_, batch_);
    if (!Check(added) || !Check(fields_.CheckAllTaken())) return false;
    level_ = kInList;
    ++position_;
    return true;
  }

  bool start_array(size_t) override {
    if (level_ != kInBatch || section_ == "message") return Unexpected();
    level_ = kInList;
    position_ = 0;
    return true;
  }

  bool end_array() override {
    level_ = kInBatch;
    return true;
  }

  bool key(std::string& name) override {
    if (level_ == kInItem) {
      field_ = name;
      return true;
    }
    if (name != "operations" && name != "conditions" && name != "message") {
      return Check(Invalid("{} is not operations, conditions or message", Quote(name)));
    }
    section_ = name;
    return sections_.insert(name).second || Check(Invalid("{} is given twice", name));
  }

  bool string(std::string& text) override {
    if (level_ != kInBatch || section_ != "message") return AddField(std::move(text));
    batch_.SetMessage(text);
    return true;
  }

  bool number_unsigned(Json::number_unsigned_t number) override { return AddField(number); }
  bool number_integer(Json::number_integer_t) override { return Unexpected(); }
  bool number_float(Json::number_float_t, const std::string&) override { return Unexpected(); }
  bool null() override { return Unexpected(); }
  bool boolean(bool) override { return Unexpected(); }
  bool binary(Json::binary_t&) override { return Unexpected(); }
  bool parse_error(size_t offset, const std::string&, const Json::exception&) override {
    return Check(Invalid("bad JSON at byte {}", offset));
  }

 private:
  enum Level : uint8_t { kOutside, kInBatch, kInList, kInItem };

  bool AddField(Scalar value) {
    return level_ == kInItem ? Check(fields_.Add(field_, std::move(value))) : Unexpected();
  }

  bool Unexpected() {
    if (level_ == kInItem) {
      return Check(Invalid("{} is not a string or a whole number from 0 up", Quote(field_)));
    }
    if (level_ != kInBatch) return Check(Invalid("expected an object"));
    return Check(Invalid("{} must be a {}", section_, section_ == "message" ? "string" : "list"));
  }

  bool Check(const absl::Status& status) {
    if (status.ok()) return true;
    error_ = level_ < kInList ? status : Within(fmt::format("{}[{}]", section_, position_), status);
    return false;
  }

  Batch batch_;
  Level level_ = kOutside;
  std::set<std::string> sections_;
  std::string section_;
  size_t position_ = 0;  // In its list.
  std::string field_;
  Fields fields_;
  absl::Status error_;
};

}  // namespace

absl::StatusOr<Batch> ParseBatchJson(std::string_view json) { return BatchParser().Parse(json); }

}  // namespace qs::program
