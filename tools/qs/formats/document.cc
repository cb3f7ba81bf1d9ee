#include "formats/document.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxValues = 8'000'000;
// What an empty value counts for, so that aliases cannot multiply those without bound either.
constexpr uint64_t kValueOverheadBytes = 8;

absl::Status TooDeep(const Input& input, uint64_t line) {
  return input.ErrorAt(line, fmt::format("values are nested more than {} deep", kMaxNesting));
}

}  // namespace

const Value* Value::Find(std::string_view name) const {
  for (size_t i = 0; kind == Kind::kMapping && i + 1 < children.size(); i += 2) {
    if (EqualsIgnoreCase(children[i]->text, name)) return children[i + 1];
  }
  return nullptr;
}

// A few lines of aliases can stand for more than any disk holds.
Document::Document(const Input& input, size_t text_bytes)
    : input_(input), max_expanded_bytes_((uint64_t{4} << 20) + uint64_t{100} * text_bytes) {}

absl::StatusOr<Value*> Document::Add(Kind kind, uint64_t line, std::string text) {
  if (values_.size() == kMaxValues) {
    return input_.ErrorAt(
        line, fmt::format("the document has more than {} names and values; JSON Lines has no limit",
                          kMaxValues));
  }
  Value& value = values_.emplace_back(Value{.kind = kind, .line = line, .text = std::move(text)});
  value.expanded_bytes = kValueOverheadBytes + value.text.size();
  if (value.is_scalar()) {
    QS_RETURN_IF_ERROR(Attach(value, line));
    return &value;
  }
  if (open_.size() == kMaxNesting) return TooDeep(input_, line);
  value.nesting = 1;
  return open_.emplace_back(&value);
}

absl::StatusOr<Value*> Document::Close() {
  Value* value = open_.back();
  open_.pop_back();
  QS_RETURN_IF_ERROR(Attach(*value, value->line));
  return value;
}

absl::Status Document::AddAlias(const Value& value, uint64_t line) {
  if (std::ranges::count(open_, &value) > 0) {
    return input_.ErrorAt(line, "the alias is inside the value that it stands for");
  }
  if (open_.size() + value.nesting > kMaxNesting) return TooDeep(input_, line);
  return Attach(value, line);
}

absl::Status Document::Attach(const Value& value, uint64_t line) {
  if (open_.empty()) return absl::OkStatus();
  Value& parent = *open_.back();
  if (parent.kind == Kind::kMapping && parent.children.size() % 2 == 0 && !value.is_scalar()) {
    return input_.ErrorAt(line, "a list or mapping cannot be a name; if it is text, quote it");
  }
  parent.children.push_back(&value);
  parent.nesting = std::max(parent.nesting, value.nesting + 1);
  parent.expanded_bytes += value.expanded_bytes;
  if (parent.expanded_bytes <= max_expanded_bytes_) return absl::OkStatus();
  return input_.ErrorAt(line, "aliases make the document more than 100 times as large as its file");
}

absl::StatusOr<std::vector<Document::Member>> Document::MembersOf(const Value& mapping) const {
  std::vector<Member> members;
  std::unordered_map<std::string_view, const Value*> seen;
  std::vector<const Value*> merged;
  for (size_t i = 0; i < mapping.children.size(); i += 2) {
    const Value& name = *mapping.children[i];
    const Value& value = *mapping.children[i + 1];
    if (name.kind == Kind::kMerge && value.kind == Kind::kList) {
      merged.insert(merged.end(), value.children.begin(), value.children.end());
    } else if (name.kind == Kind::kMerge) {
      merged.push_back(&value);
    } else {
      // Of two scalars the later wins, as in every format. Two mappings might be meant to add up.
      const auto [earlier, fresh] = seen.emplace(name.text, &value);
      if (!fresh && !(earlier->second->is_scalar() && value.is_scalar())) {
        return input_.ErrorAt(name.line, fmt::format("{} is given twice", Quote(name.text)));
      }
      members.push_back({name.text, &value});
    }
  }
  for (const Value* source : merged) {
    if (source->kind != Kind::kMapping) return input_.ErrorAt(source->line, "<< takes mappings");
    QS_ASSIGN_OR_RETURN(std::vector<Member> inherited, MembersOf(*source));
    std::erase_if(inherited, [&seen](const Member& member) { return seen.contains(member.name); });
    for (const Member& member : inherited) {
      seen.emplace(member.name, member.value);
      members.push_back(member);
    }
  }
  return members;
}

absl::Status Document::Flatten(const RecordVisitor& visit) const {
  QS_ASSIGN_OR_RETURN(const std::vector<Member> members, MembersOf(*root()));
  for (const Member& member : members) {
    QS_RETURN_IF_ERROR(Flatten(*member.value, std::string(member.name), visit));
  }
  return absl::OkStatus();
}

absl::Status Document::Flatten(const Value& value, const std::string& key,
                               const RecordVisitor& visit) const {
  if (value.is_scalar()) return visit({key, value.text, value.line});
  if (value.kind == Kind::kList) {
    for (size_t i = 0; i < value.children.size(); ++i) {
      QS_RETURN_IF_ERROR(Flatten(*value.children[i], fmt::format("{}/{}", key, i), visit));
    }
    return value.children.empty() ? visit({key, "[]", value.line}) : absl::OkStatus();
  }
  QS_ASSIGN_OR_RETURN(const std::vector<Member> members, MembersOf(value));
  for (const Member& member : members) {
    QS_RETURN_IF_ERROR(Flatten(*member.value, fmt::format("{}/{}", key, member.name), visit));
  }
  return members.empty() ? visit({key, "{}", value.line}) : absl::OkStatus();
}

}  // namespace qs::program
