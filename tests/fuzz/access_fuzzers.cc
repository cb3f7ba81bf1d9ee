// What says where a server is and who may use it: addresses, names, tokens and AWS's files.
#include <algorithm>
#include <optional>
#include <string>

#include "lib/discovery/dns.h"
#include "lib/ext/archive/aws_config.h"
#include "lib/ext/archive/aws_profile.h"
#include "lib/ext/http/xml.h"
#include "lib/rpc/reached.h"
#include "lib/rpc/server/token_file.h"
#include "lib/util/address.h"
#include "tests/fuzz/fuzzer.h"

namespace qs::internal {
namespace {

// The input is tried as an address, a URL, a name and the header qs-reached. Nothing is looked up.
void FuzzAddress(std::string_view input) {
  const std::string text(input);
  if (const absl::StatusOr<Address> address = Address::Parse(text); address.ok()) {
    const absl::StatusOr<Address> again = Address::Parse(address->ToString());
    Require(again.ok() && again->path == address->path && again->host == address->host &&
                again->port == address->port,
            "an address survives printing");
    Require(text.find('\0') == std::string::npos, "C functions see the whole of an address");
    Require(!address->is_name() || !address->is_local(), "no name from DNS counts as local");
  }
  Require(!IsSafeForSecrets(text) || text.starts_with("https://") ||
              text.substr(0, text.find('/', 7)).find('@') == std::string::npos,
          "a user's name does not pass for the host");
  if (ValidateDatabaseName(text).ok()) {
    Require(("/" + text + "/").find("/../") == std::string::npos && text[0] != '/',
            "a database stays within its directory");
  }
  Require(!ValidateServiceName(text).ok() || text.find_first_of("/?#% ") == std::string::npos,
          "a service's name is safe in a URL");
  if (const std::optional<Reached> reached = Reached::Decode(text)) {
    const Reached again = Reached::Decode(reached->Encode()).value();
    Require(!again.Below(*reached) && !reached->Below(again) && !again.ClashesWith(*reached),
            "a position survives encoding");
  }
}

Seeds AddressSeeds() {
  return {"127.0.0.1:1",         "[::1]:65535",  "localhost:0",       "db.test:7400",
          "unix:///run/qs.sock", "unix:qs.sock", "unix://///qs.sock", "http://localhost:9000/path",
          "https://db.test",     "team/flags",   "_qs._tcp.db.test",  "2 17 99"};
}

void FuzzTokens(std::string_view input) {
  const absl::StatusOr<std::unique_ptr<TokenFile>> file = TokenFile::Open(FileWith(input));
  if (!file.ok()) return Require(absl::IsInvalidArgument(file.status()), "it is InvalidArgument");
  const auto lines = (*file)->lines();
  Require(!lines->empty(), "a good file has a token");
  for (const TokenLine& line : *lines) {
    Require(!line.token.empty() && input.find(line.token) != std::string_view::npos,
            "each token is in the file");
    Require(line.read || line.write, "each token has a right");
    Require(!line.write || input.find_first_of("wW") != std::string_view::npos,
            "only a token that is said to write may");
    Require(std::ranges::count(line.prefixes, "") == 0, "no prefix allows every key");
  }
}

Seeds TokenSeeds() {
  return {"\xef\xbb\xbf# note\r\n0123456789abcdef\r\n",
          "0123456789abcdef read,write a b/c name=ci prefix=p\\040 # note\nother\tREAD\n"};
}

// The input is tried as one of AWS's shared files, and as an answer of its token service.
void FuzzAwsText(std::string_view input) {
  Require(XmlElement(input, "SecretAccessKey").size() <= 4 * input.size(),
          "an element comes from the text");
  const absl::StatusOr<AwsSettings> settings = ReadAwsSection(input, "profile a");
  if (!settings.ok()) {
    return Require(absl::IsInvalidArgument(settings.status()), "it is InvalidArgument");
  }
  for (const auto& [name, value] : *settings) {
    Require(value.find_first_of("\r\n") == std::string::npos &&
                input.find(value) != std::string_view::npos,
            "a value is a part of one line");
  }
  const std::string followed = std::string(input) + "\n[profile b]\nregion = b\nno setting\n";
  Require(ReadAwsSection(followed, "profile a") == settings, "another profile changes nothing");
}

Seeds AwsTextSeeds() {
  return {"[default]\nregion=x\n[ profile \"a\" ] ; note\r\nRegion: 'y' # note\ns3 =\n  url = z\n",
          "<Credentials><SecretAccessKey> a&amp;b </SecretAccessKey></Credentials>"};
}

const Fuzzers kFuzzers = {
    {"address", FuzzAddress, AddressSeeds},
    {"tokens", FuzzTokens, TokenSeeds},
    {"aws_text", FuzzAwsText, AwsTextSeeds},
};

}  // namespace
}  // namespace qs::internal
