// The command line: each command with its options.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/options.h"
#include "formats/csv.h"
#include "serve/serve.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// What to run if a subcommand is chosen.
using Actions = std::map<const CLI::App*, std::function<Outcome()>>;

void AddFormat(CLI::App& command, std::string& member, const std::string& help) {
  AddText(command, "--format", member, "jsonl|csv|tsv", help)
      ->transform(CLI::IsMember({"jsonl", "csv", "tsv"}, CLI::ignore_case).description(""));
}

void AddDatabaseName(CLI::App& command, Target& target, Variables& variables) {
  variables.Add(AddText(command, "--db", target.db, "NAME", "The database, if not the default one"),
                "QS_DB");
}

void AddTarget(CLI::App& command, Target& target, Variables& variables) {
  const size_t own_options = command.get_options().size();
  const auto add = [&](const std::string& name, const std::string& variable, std::string& member,
                       const std::string& placeholder, const std::string& help) {
    return variables.Add(AddText(command, name, member, placeholder, help), variable);
  };
  add("--dir", "QS_DIR", target.dir, "DIR", "Open this directory, with no server");
  add("--server", "QS_SERVER", target.server, "ADDR",
      "HOST:PORT or unix:PATH; name several to fail over")
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::Join)
      ->excludes("--dir");
  AddDatabaseName(command, target, variables);
  add("--token-file", "QS_TOKEN_FILE", target.security.token_file, "FILE", "Send its first token");
  TlsOptions& tls = target.security.tls;
  add("--tls-ca", "QS_TLS_CA", tls.ca_file, "FILE", "Use TLS, trusting these authorities");
  add("--tls-cert", "QS_TLS_CERT", tls.cert_file, "FILE", "Present this client certificate");
  add("--tls-key", "QS_TLS_KEY", tls.key_file, "FILE", "Its private key");
  add("--tls-server-name", "QS_TLS_SERVER_NAME", tls.server_name, "NAME",
      "The name in the server's certificate, if not its host");
  variables.Add(
      command.add_flag("--insecure", target.security.insecure, "Allow plain text off loopback"),
      "QS_INSECURE");
  DiscoveryOptions& discovery = target.discovery;
  add("--consul", "QS_CONSUL", discovery.consul.url, "URL", "The agent, for consul://SERVICE");
  add("--consul-token-file", "QS_CONSUL_TOKEN_FILE", discovery.consul.token_file, "FILE",
      "An ACL token for it");
  add("--dns-server", "QS_DNS_SERVER", discovery.dns_server, "IP:PORT", "Where to look up names");
  AddTime(command, "--timeout", target.timeout, "How long to wait for the server (30s)");
  const std::vector<CLI::Option*> options = command.get_options();
  for (size_t i = own_options; i < options.size(); ++i) options[i]->group("Database");
}

absl::Status CompleteTarget(const CLI::App& command, Target& target) {
  if (target.dir.empty() && target.server.empty()) {
    return Invalid("say where the database is, with --dir DIR{}",
                   command.get_option_no_throw("--server") != nullptr ? " or --server ADDR" : "");
  }
  if (!target.dir.empty() && !target.server.empty()) {
    return Invalid("QS_DIR and QS_SERVER are both set; choose with --dir or --server");
  }
  target.db_given = command.count("--db") > 0;
  return Within("--db", ValidateDatabaseName(target.db));
}

class CommandLine {
 public:
  CommandLine() {
    // With -h as a flag, a key such as -host would ask for help.
    app_.set_help_flag("--help", "Print this help");
    app_.set_version_flag("--version", "qs " QS_VERSION);
    app_.require_subcommand(0, 1);
    app_.formatter(std::make_shared<HelpFormatter>());
    AddInit();
    AddKeyCommands();
    AddHistoryCommands();
    AddFileCommands();
    AddNodeCommands();
    AddServe();
    app_.footer(
        "Example:\n  qs put --dir data greeting hello\n  qs get --dir data greeting\n\n"
        "Exits with 0 for success, 1 for an absent key or a difference, and 2 for an error.");
  }

  Outcome Run(std::vector<std::string> words) {
    if (!words.empty() && words.size() <= 2 && words.back() == "-h") words.back() = "--help";
    for (const auto& [command, action] : actions_) {
      if (!words.empty() && command->get_name() == words[0]) {
        QS_RETURN_IF_ERROR(SeparateValues(*command, words));
      }
    }
    try {
      app_.parse(std::vector<std::string>(words.rbegin(), words.rend()));
    } catch (const CLI::Success& help_or_version) {
      app_.exit(help_or_version);
      return Exit::kSuccess;
    } catch (const CLI::ParseError& error) {
      const std::vector<CLI::App*> chosen = app_.get_subcommands();
      // After a mistyped flag, or a value such as -x, CLI11 reports a missing argument. Naming the
      // word that it did not recognise helps more.
      const std::vector<std::string> unknown = app_.remaining(/*recurse=*/true);
      const auto first = std::find_if(unknown.begin(), unknown.end(),
                                      [](const std::string& word) { return word != "--"; });
      const std::string cause =
          first == unknown.end() ? error.what() : "did not expect " + Quote(*first);
      return Invalid("{}; see qs {}--help", cause,
                     chosen.empty() ? "" : chosen[0]->get_name() + " ");
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return Invalid("name a command");
    }
    CLI::App& command = *app_.get_subcommands()[0];
    QS_RETURN_IF_ERROR(variables_.Apply(command));
    // A variable that is set for everyday reads must not choose the next root.
    if (command.get_name() == "promote" && variables_.Supplied(command.get_option("--server"))) {
      return Invalid("promote does not take QS_SERVER; name the node with --server or --dir");
    }
    return actions_.at(&command)();
  }

 private:
  CLI::App& Add(const std::string& name, const std::string& summary, const std::string& example) {
    return *app_.add_subcommand(name, summary)->footer("Example:\n  " + example);
  }

  // Gives `command` the flags that choose a database, and returns the arguments for `run`.
  template <typename Args>
  Args& Bind(CLI::App& command, Outcome (*run)(const Target&, const Args&)) {
    AddTarget(command, target_, variables_);
    const auto args = std::make_shared<Args>();
    actions_[&command] = [this, &command, run, args]() -> Outcome {
      QS_RETURN_IF_ERROR(CompleteTarget(command, target_));
      return run(target_, *args);
    };
    return *args;
  }

  void AddInit() {
    CLI::App& init = Add("init", "Create an empty database for a root to serve",
                         "qs init --dir data\n  qs init --dir data --db flags");
    variables_.Add(AddText(init, "--dir", target_.dir, "DIR", "Where to keep it"), "QS_DIR");
    AddDatabaseName(init, target_, variables_);
    actions_[&init] = [this, &init]() -> Outcome {
      QS_RETURN_IF_ERROR(CompleteTarget(init, target_));
      return RunInit(target_);
    };
  }

  void AddKeyCommands() {
    const std::string if_index = "Only if the key was last written at this index; 0 for absent";
    CLI::App& put = Add("put", "Set a key, and print the write's index",
                        "qs put --dir data greeting hello\n  qs put --dir data logo - < logo.png");
    WriteArgs& put_args = Bind(put, RunPut);
    AddRequired(put, "KEY", put_args.key, "Put -- before a key or value that starts with a dash");
    AddRequired(put, "VALUE", put_args.value, "The value, or - to read standard input");
    AddNumber(put, "--if-index", put_args.if_index, if_index);

    CLI::App& get = Add("get", "Print a key's exact bytes", "qs get --dir data greeting");
    GetArgs& get_args = Bind(get, RunGet);
    AddRequired(get, "KEY", get_args.key, "The key");
    AddNumber(get, "--at", get_args.at, "Read as of this index");
    AddNumber(get, "--wait-for", get_args.wait_for, "First wait until the node has this index");
    AddTime(get, "--max-age", get_args.max_age, "Fail if the node's view may be older");
    get.get_option("--max-age")->excludes("--at");

    CLI::App& first = Add("first", "Print the first of several keys that exists, and its value",
                          "qs first --dir data www.example.com example.com com");
    FirstArgs& first_args = Bind(first, RunFirst);
    AddWords(first, "KEY", first_args.keys, "The keys, the best match first")->required();
    AddTime(first, "--max-age", first_args.max_age, "Fail if the node's view may be older");
    first.add_flag("--json", first_args.json, "Print a JSON object");

    CLI::App& del =
        Add("del", "Delete a key, and print the write's index", "qs del --dir data greeting");
    WriteArgs& del_args = Bind(del, RunDel);
    AddRequired(del, "KEY", del_args.key, "The key");
    AddNumber(del, "--if-index", del_args.if_index, if_index);

    CLI::App& scan =
        Add("scan", "List keys and values in order", "qs scan --dir data users/ --limit 10");
    ScanArgs& scan_args = Bind(scan, RunScan);
    AddText(scan, "PREFIX", scan_args.range.prefix, "", "Only keys that start with this");
    AddText(scan, "--begin", scan_args.range.begin, "KEY", "Leave out the keys below this one");
    AddText(scan, "--end", scan_args.range.end, "KEY", "Leave out this key and those above it");
    AddNumber(scan, "--limit", scan_args.range.limit, "At most this many keys");
    scan.add_flag("--reverse", scan_args.range.reverse, "List from the last key down");
    scan.add_flag("--keys-only", scan_args.range.keys_only, "Leave out the values");
    scan.add_flag("--json", scan_args.json, kJsonLines);

    CLI::App& watch = Add("watch", "Print the contents, then each change as it happens",
                          "qs watch --server unix:qs.sock flags/ --after now");
    WatchArgs& watch_args = Bind(watch, RunWatch);
    AddText(watch, "PREFIX", watch_args.prefix, "", "Only keys that start with this");
    AddText(watch, "--after", watch_args.after, "PLACE",
            "Only changes after INDEX, GENERATION_ID:INDEX, a cursor that watch printed, or now");
    watch.add_flag("--keys-only", watch_args.keys_only, "Leave out the values");
    watch.add_flag("--json", watch_args.json, kJsonLines);
  }

  void AddHistoryCommands() {
    CLI::App& history =
        Add("history", "List a key's versions, newest first", "qs history --dir data greeting");
    HistoryArgs& history_args = Bind(history, RunHistory);
    AddRequired(history, "KEY", history_args.key, "The key");
    AddNumber(history, "--limit", history_args.limit, "At most this many versions");
    history.add_flag("--json", history_args.json, kJsonLines);

    CLI::App& diff =
        Add("diff", "Show what differs between two indexes", "qs diff --dir data 41 45");
    SpanArgs& diff_args = Bind(diff, RunDiff);
    AddNumber(diff, "FROM", diff_args.first, "The older index")->required();
    AddNumber(diff, "TO", diff_args.last, "The newer index, if not the current one");
    diff.add_flag("--json", diff_args.json, kJsonLines);

    CLI::App& revert =
        Add("revert", "Undo writes with one new write", "qs revert --dir data 42 45");
    SpanArgs& revert_args = Bind(revert, RunRevert);
    AddNumber(revert, "FIRST", revert_args.first, "The index of the write to undo")->required();
    AddNumber(revert, "LAST", revert_args.last, "Undo every write through this one too");
  }

  void AddFileCommands() {
    CLI::App& load = Add("import", "Load a JSON Lines, CSV or TSV file",
                         "qs import --dir data users.csv --key-column id --value-column email\n"
                         "  qs import --dir data flags.jsonl --sync flags/ --dry-run");
    ImportArgs& args = Bind(load, RunImport);
    AddRequired(load, "FILE", args.file, "The file, or - for standard input");
    AddFormat(load, args.format, "Without it, .csv and .tsv are tables and the rest JSON Lines");
    AddText(load, "--key-column", args.columns.key, "NAME", "The keys' column or field (key)");
    AddText(load, "--value-column", args.columns.value, "NAME",
            "The values' column or field (value)");
    load.add_flag("--no-header", args.no_header, "Every row is a key and a value")
        ->excludes("--key-column", "--value-column");
    AddParsed(load, "--delimiter", args.delimiter, ParseDelimiter,
              "What separates a table's cells: one character, or tab")
        ->type_name("CHAR");
    load.add_flag("--no-quotes", args.no_quotes, "A quote in a table is only text");
    load.add_flag("--strip-apostrophes", args.strip_apostrophes,
                  "Drop the apostrophe from a table's cells such as '=1 and '+1");
    load.add_option_function<std::string>(
            "--sync", [&args](const std::string& prefix) { args.sync_prefix = prefix; },
            "Make the keys under PREFIX equal the file, writing only the difference")
        ->type_name("PREFIX");
    AddText(load, "--max-delete", args.max_delete, "N|N%", "Let --sync delete this many keys (10%)")
        ->needs("--sync");
    load.add_flag("--dry-run", args.dry_run, "Check the file and say what would change");

    CLI::App& dump = Add("export", "Print every key and value, in key order",
                         "qs export --dir data --output data.jsonl");
    ExportArgs& export_args = Bind(dump, RunExport);
    AddText(dump, "PREFIX", export_args.prefix, "", "Only keys that start with this");
    AddText(dump, "--output", export_args.output, "FILE", "Write this file whole, or not at all")
        ->check(RefuseEmpty);
    AddFormat(dump, export_args.format, "Without it, JSON Lines, unless FILE is .csv or .tsv");

    CLI::App& sizes = Add("working-set", "Show a proxy's hit ratio at each cache size",
                          "qs working-set access.log");
    AddRequired(sizes, "FILE", working_set_.file, "One key a line, or - for standard input");
    sizes.add_flag("--json", working_set_.json, "Print a list of {share, hit_ratio}");
    actions_[&sizes] = [this] { return RunWorkingSet(working_set_); };
  }

  void AddNodeCommands() {
    CLI::App& status = Add("status", "Show a node's role, position, sizes and peers",
                           "qs status --server unix:qs.sock --json");
    status.add_flag("--json", Bind(status, RunStatus).json, "Print one flat JSON object");

    CLI::App& topology =
        Add("topology", "Draw the replication tree below a server; ask the root for all of it",
            "qs topology --server unix:root.sock\n  qs topology --server unix:root.sock --dot | "
            "dot -Tsvg > tree.svg");
    TopologyArgs& topology_args = Bind(topology, RunTopology);
    topology.add_flag("--dot", topology_args.dot, "Print Graphviz");
    topology.add_flag("--json", topology_args.json, kJsonLines)->excludes("--dot");

    CLI::App& verify = Add("verify", "Check every file and value, and compare two nodes",
                           "qs verify --server unix:root.sock --against unix:proxy.sock");
    VerifyArgs& verify_args = Bind(verify, RunVerify);
    AddText(verify, "--against", verify_args.against_server, "ADDR", "Compare with this server")
        ->check(RefuseEmpty);
    AddText(verify, "--against-dir", verify_args.against_dir, "DIR", "Compare with this directory")
        ->check(RefuseEmpty)
        ->excludes("--against");

    CLI::App& backup = Add("backup", "Copy every database of a root or replica, or one with --db",
                           "qs backup --server unix:qs.sock monday");
    AddRequired(backup, "BACKUP", Bind(backup, RunBackup).backup, "A missing or empty directory");

    const std::string generation = "Start at least this generation";
    CLI::App& restore =
        Add("restore", "Make a new root of every database in a backup or an archive",
            "qs restore monday --dir data\n  qs restore s3://bucket/prefix --dir data");
    RecoveryArgs& restore_args = Bind(restore, RunRestore);
    AddRequired(restore, "BACKUP", restore_args.backup,
                "What qs backup wrote, or an archive's URL");
    AddNumber(restore, "--at", restore_args.at, "Restore an archive as of this index");
    AddNumber(restore, "--min-generation", restore_args.min_generation, generation);

    CLI::App& promote =
        Add("promote", "Make a replica the root", "qs promote --server unix:qs.sock");
    AddNumber(promote, "--min-generation", Bind(promote, RunPromote).min_generation, generation);

    CLI::App& repair = Add("repair", "Save what is left of a damaged root, as a last resort",
                           "qs repair --dir data");
    RecoveryArgs& repair_args = Bind(repair, RunRepair);
    AddNumber(repair, "--min-generation", repair_args.min_generation, generation);
    repair.add_flag("--last-copy", repair_args.last_copy,
                    "Make a root even of a replica, or a root on etcd");
  }

  void AddServe() {
    CLI::App& serve = Add(
        "serve", "Run a root, replica, proxy or an archive's cache",
        "qs serve --role root --dir data --listen unix:root.sock\n"
        "  qs serve --role proxy --dir cache --listen unix:proxy.sock --upstream unix:root.sock\n\n"
        "A root's directory must hold a database; qs init creates one. Each setting is also a key\n"
        "of the --config file. Sizes and times read as 200GiB and 500ms.");
    variables_.Add(
        AddText(serve, "--config", serve_.config_file, "FILE", "Read settings from this YAML file"),
        "QS_CONFIG");
    serve.add_flag("--check", serve_.check, "Validate and print the settings, then exit");
    serve.add_flag("--list-settings", serve_.list_settings, "Print the reference as Markdown");
    for (const Setting& setting : SettingTable()) {
      const std::string flag = fmt::format("--{}", setting.name);
      std::string help(setting.help);
      if (setting.is_list()) help += " Repeatable.";
      if (!setting.is_switch() && !setting.Default().empty())
        help += " (" + setting.Default() + ")";
      CLI::Option* option =
          setting.is_switch()
              ? serve.add_flag(flag)
              : serve.add_option(flag)->type_name(std::string(setting.Placeholder()));
      option->description(help)->take_all()->group(setting.of_process() ? "Process" : "Database");
      variables_.Add(option, setting.EnvironmentName());
    }
    actions_[&serve] = [this, &serve] {
      for (const Setting& setting : SettingTable()) {
        const std::string flag = fmt::format("--{}", setting.name);
        const CLI::Option* option = serve.get_option(flag);
        if (option->count() == 0) continue;
        Given& given = serve_.flags[&setting] = {option->results(), flag};
        if (!variables_.Supplied(option)) continue;
        given.origin = setting.EnvironmentName();
        if (setting.is_list()) given.values = SplitAddresses(given.values[0]);
      }
      return RunServe(serve_);
    };
  }

  static constexpr const char* kJsonLines = "Print one JSON object a line";

  CLI::App app_{"A replicated, read-mostly key-value store.", "qs"};
  Actions actions_;
  Variables variables_;
  Target target_;
  WorkingSetArgs working_set_;
  ServeArgs serve_;
};

Outcome Main(int argc, char** argv) {
  try {
    QS_ASSIGN_OR_RETURN(const Exit exit,
                        CommandLine().Run(std::vector<std::string>(argv + 1, argv + argc)));
    QS_RETURN_IF_ERROR(Flush());
    return exit;
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace
}  // namespace qs::program

int main(int argc, char** argv) {
  const qs::program::Outcome outcome = qs::program::Main(argc, argv);
  if (outcome.ok()) return static_cast<int>(*outcome);
  qs::program::Note("qs: " + qs::program::Message(outcome.status()));
  return qs::program::kErrorExit;
}
