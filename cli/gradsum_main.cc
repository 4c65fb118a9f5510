#include "cli/gradsum_main.h"

#include <map>

#include <CLI/CLI.hpp>

#include "cli/train.h"
#include "common/base/child_process.h"
#include "common/base/status.h"

namespace gradsum {
namespace {

Action DefineTrainCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Runs a whole job on this machine.");
  auto flags = std::make_shared<TrainFlags>();
  flags->job.AddTo(app);
  flags->devices.AddTo(app);
  AddCount(app, "--workers", flags->workers, 1024,
           "Worker processes. Each has --cpus, or a part of --gpus. Default: one, in this process");
  return [flags, tasks = WithBuiltInTasks(tasks)] { return Train(*flags, tasks); };
}

}  // namespace

int GradsumMain(int argc, char** argv, const TaskRegistry& tasks) {
  return RunProgram("gradsum", argc, argv, [&](CLI::App& app) -> Action {
    app.description("Trains a model on any number of devices, with the one-device result.");
    app.require_subcommand(0, 1);
    std::map<std::string, Action> actions;
    actions["train"] = DefineTrainCommand(*app.add_subcommand("train"), tasks);
    actions["server"] = DefineServerCommand(*app.add_subcommand("server"));
    actions["worker"] =
        DefineWorkerCommand(*app.add_subcommand("worker"), tasks, {ThisProgram(), "worker"});
    return [&app, actions] {
      if (app.get_subcommands().empty()) {
        return BadInput("a command is required, as in: gradsum train JOB --out DIR; see --help");
      }
      return actions.at(app.get_subcommands()[0]->get_name())();
    };
  });
}

}  // namespace gradsum
