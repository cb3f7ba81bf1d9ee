// What lies under scans: iterators that are reused and taken back, and servers that lack new calls.
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/storage/iterator_pool.h"
#include "qs/client.h"
#include "qs/v1/data.grpc.pb.h"
#include "tests/internal/rig.h"
#include "tests/support/files.h"

namespace qs::test {
namespace {

using ::testing::HasSubstr;

std::string NextKey(Scanner& scanner) { return Must(scanner.Next()).value_or(Item{"end", {}}).key; }

// A scan shows one index.
using Rule4 = Rig;

TEST_F(Rule4, ScanKeepsItsPlaceAndIndexWhenItsIteratorIsTakenBack) {
  Store& root = OpenRoot();
  Must(root.Write(Batch().Put("a", "1").Put("b", "1").Put("c", "1")));
  const auto up = Must(root.Scan());
  const auto down = Must(root.Scan({.reverse = true}));
  Must(root.Write(Batch().Delete("b").Put("bb", "2")));
  std::string keys;
  for (int step = 0; step < 4; ++step) {
    keys += NextKey(*up) + " ";
    keys += NextKey(*down) + " ";
    DatabaseOf(root)->engine().iterators().ExpireAll();
  }
  EXPECT_EQ(keys, "a c b b c a end end ");
}

using ScanIterators = Rig;

TEST_F(ScanIterators, AReusedIteratorTakesTheBoundsAndIndexOfItsNewScan) {
  Store& root = OpenRoot();
  Batch batch;
  for (int i = 0; i < 400; ++i) batch.Put(Key("k", i), RandomBytes(100, i));
  Must(root.Write(batch));
  Must(root.Compact());  // Bounds also steer the reading of tables.
  const auto count = [&](int begin, int end, bool reverse) {
    const auto scanner =
        Must(root.Scan({.begin = Key("k", begin), .end = Key("k", end), .reverse = reverse}));
    int items = 0;
    while (Must(scanner->Next())) ++items;
    return items;
  };
  for (const bool reverse : {false, true}) {
    EXPECT_EQ(count(200, 201, reverse), 1);
    EXPECT_EQ(count(199, 203, reverse), 4);
    EXPECT_EQ(count(0, 400, reverse), 400);
    EXPECT_EQ(count(200, 202, reverse), 2);
  }
  Must(root.Write(Batch().Delete(Key("k", 200))));
  EXPECT_EQ(count(200, 202, false), 1);
  EXPECT_EQ(count(200, 202, true), 1);
}

using ProxyScan = Rig;

TEST_F(ProxyScan, TakesAValueFromMemoryOnlyIfItIsTheVersionOfTheScan) {
  Store& root = OpenRoot();
  Must(root.Write(Batch().Put("changed", "old").Put("same", "old")));
  Proxy& proxy = OpenProxy();
  const auto snapshot = Must(proxy.GetSnapshot());
  Reach(proxy, Must(root.Write(Batch().Put("changed", "new"))));
  ASSERT_TRUE(Eventually([&] {
    Must(proxy.MultiGet({"changed", "same"}, kPatient));
    return IsHot(proxy, "changed") && IsHot(proxy, "same");
  }));
  EXPECT_EQ(Must(Drain(*Must(snapshot->Scan({.read = kPatient})))),
            (Contents{{"changed", {"old", 1}}, {"same", {"old", 1}}}));
  EXPECT_EQ(Must(ScanAll(proxy)), (Contents{{"changed", {"new", 2}}, {"same", {"old", 1}}}));
}

// A server from before GetFirst, OpenScanner and reverse scans, which holds the keys a and b.
class OldServer : public ::testing::Test, public v1::Data::Service {
 protected:
  grpc::Status MultiGet(grpc::ServerContext* /*context*/, const v1::MultiGetRequest* request,
                        v1::Page* page) override {
    for (const std::string& key : request->keys()) Answer(key, *page);
    return {};
  }

  grpc::Status Scan(grpc::ServerContext* /*context*/, const v1::ScanRequest* /*request*/,
                    grpc::ServerWriter<v1::Page>* writer) override {
    v1::Page page;
    page.set_index(1);
    writer->Write(page);
    for (const char* key : {"a", "b"}) Answer(key, page);
    writer->Write(page);
    return {};
  }

  static void Answer(const std::string& key, v1::Page& page) {
    v1::Item& item = *page.add_items();
    item.set_key(key);
    if (key != "a" && key != "b") return;
    item.mutable_value()->set_data(key);
    item.mutable_value()->set_length(key.size());
    item.mutable_value()->set_index(1);
  }

  const TempDir dir_;
  const std::string address_ = "unix:" + dir_ / "socket";
  const std::unique_ptr<Client> client_ = Must(Client::Connect({.address = address_}));
  const std::unique_ptr<grpc::Server> server_ =
      grpc::ServerBuilder()
          .AddListeningPort(address_, grpc::InsecureServerCredentials())
          .RegisterService(this)
          .BuildAndStart();
};

TEST_F(OldServer, AnswersGetFirstThroughMultiGet) {
  const std::vector<std::string_view> keys = {"none", "b", "a"};
  std::string value;
  EXPECT_EQ(Must(client_->GetFirst(keys, value)), (Match{1, 1}));
  EXPECT_EQ(value, "b");
}

TEST_F(OldServer, ScansForwardsAndIsNamedAsTheCauseOfWhatItCannotDo) {
  const auto scanner = Must(client_->Scan());
  EXPECT_EQ(NextKey(*scanner), "a");
  for (const absl::Status& status :
       {scanner->Seek("a"), client_->Scan({.reverse = true}).status()}) {
    EXPECT_THAT(status, StatusIs(absl::StatusCode::kUnimplemented));
    EXPECT_THAT(status.ToString(), HasSubstr("is too old"));
  }
  EXPECT_EQ(NextKey(*scanner), "b");
  EXPECT_EQ(NextKey(*scanner), "end");
}

}  // namespace
}  // namespace qs::test
