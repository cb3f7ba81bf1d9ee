#include "formats/json.h"

#include "absl/strings/escaping.h"
#include "formats/json_parser.h"
#include "util/generation.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

std::string JsonString(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

JsonObject& JsonObject::Text(std::string_view name, std::string_view text) {
  return Raw(name, JsonString(text));
}

JsonObject& JsonObject::Bytes(std::string_view name, std::string_view bytes) {
  if (IsText(bytes)) return Text(name, bytes);
  return Raw(fmt::format("{}{}", name, kBase64Suffix), '"' + absl::Base64Escape(Absl(bytes)) + '"');
}

JsonObject& JsonObject::Number(std::string_view name, uint64_t number) {
  return Raw(name, std::to_string(number));
}

JsonObject& JsonObject::Real(std::string_view name, double number) {
  return Raw(name, Json(number).dump());
}

JsonObject& JsonObject::Bool(std::string_view name, bool value) {
  return Raw(name, value ? "true" : "false");
}

JsonObject& JsonObject::Raw(std::string_view name, std::string_view json) {
  fields_.append(fields_.empty() ? "\"" : ",\"").append(name).append("\":").append(json);
  return *this;
}

JsonObject ItemJson(const Item& item, bool key_only) {
  JsonObject object = JsonObject().Bytes("key", item.key);
  if (!key_only) object.Bytes("value", item.entry.value);
  object.Number("index", item.entry.index);
  return object;
}

JsonObject PositionJson(const Position& position) {
  return JsonObject()
      .Text("role", RoleName(position.role))
      .Number("index", position.index)
      .Number("generation", position.generation)
      .Text("generation_id", Generation::Of(position).ToString())
      .Bool("ready", position.ready)
      .Real("age_seconds", absl::ToDoubleSeconds(position.age));
}

std::string JsonLine(const Item& item, absl::Time expires) {
  JsonObject object = JsonObject().Bytes("key", item.key).Bytes("value", item.entry.value);
  if (expires != absl::InfiniteFuture()) object.Text(kExpiresField, Timestamp(expires));
  return object.ToLine();
}

}  // namespace qs::program
