// AWS's files and names. Nothing here opens a connection.
#include "lib/ext/archive/aws_config.h"
#include "lib/ext/archive/aws_profile.h"
#include "lib/ext/archive/command.h"
#include "lib/ext/http/xml.h"
#include "tests/support/status.h"

namespace qs::test {
namespace {

using internal::AwsSettings;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(AwsProfile, IsReadHoweverItWasTypedOrSaved) {
  const AwsSettings expected = {{"id", "a#b"}, {"secret", "c/d+e="}};
  for (const char* text : {
           "[profile p]\nid=a#b\nsecret=c/d+e=",
           "\xEF\xBB\xBF[profile p]\r\nid = a#b\r\n\r\nsecret = c/d+e=\r\n",
           "[profile p]\rid = a#b\rsecret = c/d+e=\r",
           "# one\n; two\n[ profile\tp ]# three\nid = a#b ; four\n  # five\nsecret = c/d+e=\t# six",
           "  [profile \"p\"]  \n\tID\t=\t\"a#b\"  \n    Secret: 'c/d+e='\n",
           "[profile p]\nid = old\n[p]\nid = x\nnonsense\n[profile p]\nid = a#b\nsecret = c/d+e=",
       }) {
    EXPECT_THAT(internal::ReadAwsSection(text, "profile p"), IsOkAndHolds(expected)) << text;
  }
  EXPECT_THAT(internal::ReadAwsSection("[p]\ns3 =\n  region = a\nregion = b", "p"),
              IsOkAndHolds(AwsSettings{{"s3", ""}, {"s3.region", "a"}, {"region", "b"}}));
}

TEST(AwsProfile, AnErrorNamesTheLineAndQuotesNothing) {
  using std::string_view_literals::operator""sv;
  const std::pair<std::string_view, const char*> cases[] = {
      {"[p]\n\nhunter2", "line 3"},
      {"[p]\r\n[hunter2\r\n", "line 2"},
      {"\xFF\xFE[\0p\0]\0"sv, "UTF-16"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(internal::ReadAwsSection(text, "p"),
                FailsWith(AllOf(HasSubstr(message), Not(HasSubstr("hunter2")))));
  }
}

TEST(AwsHost, IsInChinasOwnDomainThere) {
  EXPECT_EQ(internal::AwsHost("s3", "eu-west-1"), "s3.eu-west-1.amazonaws.com");
  EXPECT_EQ(internal::AwsHost("s3", "cn-north-1"), "s3.cn-north-1.amazonaws.com.cn");
  EXPECT_EQ(internal::AwsHost("sts", "cn-northwest-1"), "sts.cn-northwest-1.amazonaws.com.cn");
}

TEST(AwsSecrets, CrossNoNetworkInClear) {
  for (const char* url : {"https://agent.invalid/v1", "http://127.0.0.1:1/v1", "http://[::1]"}) {
    EXPECT_TRUE(internal::IsSafeForSecrets(url)) << url;
  }
  for (const char* url : {"http://agent.invalid/", "http://127.0.0.1:1@agent.invalid/",
                          "http://169.254.agent.invalid/", "file:///secret", "127.0.0.1:1"}) {
    EXPECT_FALSE(internal::IsSafeForSecrets(url)) << url;
  }
}

TEST(AwsXml, GivesAnElementsTextOrNothing) {
  const std::pair<const char*, const char*> cases[] = {
      {"<?xml version='1.0'?><A><Error><Code>\n Slow </Code></Error></A>", "Slow"},
      {"<Error><Code lang='en'>a &amp; b&#39;s</Code></Error>", "a & b's"},
      {"<Error><!-- <Code>no</Code> --><Code><![CDATA[<yes>]]></Code></Error>", "<yes>"},
      {"<Error><Code/></Error>", ""},
      {"Bad Gateway", ""},
      {"", ""},
  };
  for (const auto& [xml, code] : cases) EXPECT_EQ(internal::XmlElement(xml, "Code"), code) << xml;
}

TEST(Command, IsBoundedInTimeAndOutput) {
  const internal::CancellationToken never{};
  EXPECT_THAT(internal::RunCommand("cat; echo 'a  b'", {never}), IsOkAndHolds("a  b\n"));
  EXPECT_THAT(internal::RunCommand("echo secret; echo why >&2; exit 3", {never}),
              FailsWith("it exited with 3: \"why\""));
  EXPECT_THAT(internal::RunCommand("head -c 100000 /dev/zero; sleep 60", {never}),
              FailsWith(HasSubstr("too much")));
  EXPECT_THAT(internal::RunCommand("sleep 60", {never, 1, internal::Deadline::Now()}),
              FailsWith(HasSubstr("in time")));
}

}  // namespace
}  // namespace qs::test
