#include "cli/gradsum_main.h"

#include <map>

#include <CLI/CLI.hpp>

#include "cli/export.h"
#include "cli/init.h"
#include "cli/one_device.h"
#include "cli/status.h"
#include "cli/train.h"
#include "common/base/status.h"
#include "common/config/home.h"

namespace gradsum {
namespace {

Action DefineTrainCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Runs a whole job on this machine.");
  auto flags = std::make_shared<TrainFlags>();
  flags->job.AddTo(app);
  flags->devices.AddTo(app);
  AddCount(app, "--workers", flags->workers, 1024,
           "Worker processes. Each has --cpus, or a part of --gpus. Default: one, in this process");
  app.add_option("--token-file", flags->security.token_file,
                 "A secret with which other users of this machine can join the job")
      ->type_name("FILE");
  return [flags, tasks = WithBuiltInTasks(tasks)] { return Train(*flags, tasks); };
}

std::shared_ptr<OneDeviceFlags> AddOneDeviceFlags(CLI::App& app) {
  auto flags = std::make_shared<OneDeviceFlags>();
  AddJobArguments(app, flags->job, flags->overrides);
  flags->devices.AddTo(app);
  for (const char* flag : {"--bucket-size", "--max-samples", DeviceFlags::kNoSharedMemoryFlag}) {
    app.remove_option(app.get_option(flag));
  }
  return flags;
}

Action DefineVerifyCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Checks whether splitting a batch changes the task's losses or gradients.");
  return [flags = AddOneDeviceFlags(app), tasks = WithBuiltInTasks(tasks)] {
    return Verify(*flags, tasks);
  };
}

Action DefineEvalCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Evaluates a file of weights, and prints the result as JSON.");
  auto weights = std::make_shared<std::string>();
  app.add_option("--weights", *weights, "safetensors, or a state_dict from torch.save (required)")
      ->type_name("FILE");
  return [flags = AddOneDeviceFlags(app), weights, tasks = WithBuiltInTasks(tasks)] {
    if (weights->empty()) return BadInput("--weights FILE is required; see --help");
    return EvaluateWeights(*flags, tasks, ExpandHome(*weights));
  };
}

Action DefineExportCommand(CLI::App& app) {
  app.description("Writes a run's final weights as a file for torch.load.");
  auto flags = std::make_shared<ExportOptions>();
  const auto add_path = [&](const char* name, std::filesystem::path& path, const char* help) {
    const auto set = [&path](const std::string& text) { path = ExpandHome(text); };
    app.add_option_function<std::string>(name, set, help)->type_name("");
  };
  add_path("DIR", flags->run, "The run's --out");
  add_path("FILE", flags->file, "The file to write, such as model.pt");
  app.add_option("--key", flags->key, "Put the state_dict under this key, such as state_dict");
  app.add_option("--prefix", flags->prefix, "Put this before every name, such as module.");
  app.add_flag("--force", flags->force, "Replace FILE if it exists");
  return [flags] {
    return flags->file.empty() ? BadInput("DIR and FILE are required; see --help") : Export(*flags);
  };
}

Action DefineInitCommand(CLI::App& app) {
  app.description("Writes a task and a job to start from.");
  auto folder = std::make_shared<std::string>(".");
  app.add_option("DIR", *folder, "Where. Default: here")->type_name("");
  return [folder] { return WriteStarter(ExpandHome(*folder)); };
}

}  // namespace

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
    actions["export"] = DefineExportCommand(*app.add_subcommand("export"));
    return [&app, actions] {
      if (app.get_subcommands().empty()) {
        return BadInput("a command is required, as in: gradsum train JOB --out DIR; see --help");
      }
      return actions.at(app.get_subcommands()[0]->get_name())();
    };
  });
}

}  // namespace gradsum
