// qs topology: the replication tree, as text, as JSON Lines or for Graphviz.
#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "absl/strings/str_replace.h"
#include "cli/commands.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

std::string State(const TreeNode& node, bool lag_unknown) {
  if (node.role == Role::kRoot) return fmt::format("root, index {}", node.index);
  return fmt::format(
      "{}{}, index {}, lag {}, age {}", node.lost ? "LOST " : "", RoleName(node.role), node.index,
      lag_unknown ? "unknown" : std::to_string(node.lag_entries), RoundedDuration(node.age));
}

std::string AsText(const std::vector<TreeNode>& unsorted, bool lag_unknown) {
  std::vector<TreeNode> tree = unsorted;
  std::sort(tree.begin() + 1, tree.end(), [](const TreeNode& a, const TreeNode& b) {
    return std::tie(a.role, a.name) < std::tie(b.role, b.name);
  });
  std::map<uint64_t, std::vector<const TreeNode*>> children;
  for (size_t i = 1; i < tree.size(); ++i) children[tree[i].parent].push_back(&tree[i]);

  struct Line {
    const TreeNode* node;
    std::string branch;  // Before its name.
    std::string indent;  // Before its children's branches.
  };
  std::string text;
  for (std::vector<Line> pending = {{&tree[0], "", ""}}; !pending.empty();) {
    const auto [node, branch, indent] = std::move(pending.back());
    pending.pop_back();
    text += fmt::format("{}{}  {}", branch, OneLine(node->name), State(*node, lag_unknown));
    text += node == &tree[0] ? "\n" : ", round trip " + RoundedDuration(node->round_trip) + "\n";
    const std::vector<const TreeNode*> below = std::move(children[node->id]);
    for (auto child = below.rbegin(); child != below.rend(); ++child) {
      const bool last = child == below.rbegin();
      pending.push_back({*child, indent + (last ? "└─ " : "├─ "), indent + (last ? "   " : "│  ")});
    }
  }
  return text;
}

std::string AsGraphviz(const std::vector<TreeNode>& tree, bool lag_unknown) {
  std::string dot = "digraph qs {\n  rankdir=LR;\n";
  for (const TreeNode& node : tree) {
    const std::string name =
        absl::StrReplaceAll(OneLine(node.name), {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}});
    dot += fmt::format("  n{:x} [label=\"{}\\n{}\", shape={}];\n", node.id, name,
                       State(node, lag_unknown), node.role == Role::kProxy ? "ellipse" : "box");
    if (&node == &tree[0]) continue;
    dot += fmt::format("  n{:x} -> n{:x} [label=\"{}\"];\n", node.parent, node.id,
                       RoundedDuration(node.round_trip));
  }
  return dot + "}\n";
}

std::string AsJson(const std::vector<TreeNode>& tree, bool lag_unknown) {
  std::string lines;
  for (const TreeNode& node : tree) {
    JsonObject object;
    object.Text("id", fmt::format("{:016x}", node.id))
        .Raw("parent", node.parent == 0 ? "null" : fmt::format("\"{:016x}\"", node.parent))
        .Text("name", node.name)
        .Text("role", RoleName(node.role))
        .Number("index", node.index)
        .Raw("lag_entries", lag_unknown ? "null" : std::to_string(node.lag_entries))
        .Real("age_seconds", absl::ToDoubleSeconds(node.age))
        .Real("round_trip_seconds", absl::ToDoubleSeconds(node.round_trip))
        .Bool("lost", node.lost);
    lines += object.ToLine();
  }
  return lines;
}

}  // namespace

Outcome RunTopology(const Target& target, const TopologyArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  if (stats.tree.empty()) return absl::DataLossError("the server described no node");
  const auto format = args.dot ? AsGraphviz : args.json ? AsJson : AsText;
  QS_RETURN_IF_ERROR(Print(format(stats.tree, stats.lag_unknown())));
  if (!stats.upstream.empty()) Note("the tree goes on above this node, at " + stats.upstream);
  return Exit::kSuccess;
}

}  // namespace qs::program
