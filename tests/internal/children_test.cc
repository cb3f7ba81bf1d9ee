#include "lib/db/children.h"

#include <span>

#include "lib/testing/fake_clock.h"
#include "tests/support/status.h"

namespace qs::internal {
namespace {

using absl::Seconds;
using test::Must;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class ReportedTree : public ::testing::Test {
 protected:
  static TreeNode Replica(uint64_t id, uint64_t parent, const char* name) {
    return {id, parent, name, Role::kReplica, /*index=*/7, /*lag_entries=*/0, Seconds(1), {}};
  }

  // One line for each node below a root that is at index 10.
  std::vector<std::string> Lines() const {
    std::vector<TreeNode> tree = {{.id = 1, .index = 10}};
    children_.AppendTo(tree);
    std::vector<std::string> lines;
    for (const TreeNode& node : std::span(tree).subspan(1)) {
      lines.push_back(node.name + " under " + std::to_string(node.parent) + ", lag " +
                      std::to_string(node.lag_entries) + ", " + absl::FormatDuration(node.age) +
                      (node.lost ? ", lost" : ""));
    }
    return lines;
  }

  FakeClock clock_;
  Children children_{clock_};
};

TEST_F(ReportedTree, ASilentFollowerAgesIsLostAndIsForgotten) {
  std::shared_ptr<void> stream = Must(children_.Admit(2, true, 0));
  children_.NoteReport({Replica(2, 0, "a"), Replica(3, 2, "b")});
  clock_.Advance(Seconds(2));
  EXPECT_THAT(Lines(), ElementsAre("a under 1, lag 3, 3s", "b under 2, lag 3, 3s"));
  EXPECT_THAT(children_.TakeLost(), IsEmpty());

  stream.reset();
  clock_.Advance(Seconds(4));
  EXPECT_THAT(Lines(), ElementsAre("a under 1, lag 3, 7s, lost", "b under 2, lag 3, 7s, lost"));
  EXPECT_THAT(children_.TakeLost(), ElementsAre("a"));
  clock_.Advance(Children::kListedFor);
  EXPECT_THAT(children_.TakeLost(), IsEmpty());
  EXPECT_THAT(Lines(), IsEmpty());
}

TEST_F(ReportedTree, AFollowerThatMovedOrRestartedIsNotLost) {
  std::shared_ptr<void> first = Must(children_.Admit(2, true, 0));
  std::shared_ptr<void> second = Must(children_.Admit(3, true, 0));
  children_.NoteReport({Replica(2, 0, "moves")});
  children_.NoteReport({Replica(3, 0, "restarts")});
  first.reset();
  second = Must(children_.Admit(4, true, 0));
  clock_.Advance(Seconds(6));
  children_.NoteReport({Replica(4, 0, "restarts"), Replica(2, 4, "moves")});
  EXPECT_THAT(Lines(), ElementsAre("restarts under 1, lag 3, 1s", "moves under 4, lag 3, 1s"));
}

}  // namespace
}  // namespace qs::internal
