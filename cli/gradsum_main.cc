#include "cli/gradsum_main.h"

#include <map>

#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "common/base/status.h"
#include "server/server_command.h"
#include "worker/worker_command.h"

namespace gradsum {

int GradsumMain(int argc, char** argv, const TaskRegistry& tasks) {
  return RunProgram("gradsum", argc, argv, [&](CLI::App& app) -> Action {
    app.description("Trains a model on any number of devices, with the one-device result.");
    app.require_subcommand(0, 1);
    std::map<std::string, Action> actions;
    actions["init"] = DefineInitCommand(*app.add_subcommand("init"));
    actions["train"] = DefineTrainCommand(*app.add_subcommand("train"), tasks);
    actions["server"] = DefineServerCommand(*app.add_subcommand("server"));
    actions["worker"] = DefineWorkerCommand(*app.add_subcommand("worker"), tasks);
    actions["status"] = DefineStatusCommand(*app.add_subcommand("status"));
    actions["verify"] = DefineVerifyCommand(*app.add_subcommand("verify"), tasks);
    actions["eval"] = DefineEvalCommand(*app.add_subcommand("eval"), tasks);
    actions["export"] = DefineExportCommand(*app.add_subcommand("export"), tasks);
    return [&app, actions] {
      if (app.get_subcommands().empty()) {
        return BadInput("a command is required, as in: gradsum train JOB --out DIR; see --help");
      }
      return actions.at(app.get_subcommands()[0]->get_name())();
    };
  });
}

}  // namespace gradsum
