#include "common/config/job_file.h"

#include <google/protobuf/text_format.h>

#include "tests/common/config/job_fixture.h"

namespace gradsum {
namespace {

using test::kMinimalJob;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class JobFileTest : public test::JobFixture {
 protected:
  template <typename Message>
  static void ExpectProto(const Message& actual, const std::string& text) {
    Message expected;
    ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &expected));
    EXPECT_EQ(actual.DebugString(), expected.DebugString());
  }

  // A job whose optimizer is on line 4.
  static std::string With(const std::string& optimizer) {
    return "task: t\nbatch_size: 8\nepochs: 2\noptimizer: " + optimizer + "\n";
  }
};

TEST_F(JobFileTest, FillsInDefaultsForMissingAndNullKeys) {
  for (const char* rest :
       {"", "args:\nsteps: ~\nseed: null\nshuffle:\nschedule: ~\ncheckpoint:\n"}) {
    v1::Job job = Load(kMinimalJob + rest);
    job.clear_origins();
    job.clear_folder();
    ExpectProto(job, R"(task: "t" args_json: "{}" batch_size: 8 epochs: 2 shuffle: true
        optimizer {algorithm: ALGORITHM_SGD defaults {lr: 0.001}} schedule {decay: DECAY_CONSTANT}
        checkpoint {enabled: true every_minutes: 10 keep: 3}
        precision: PRECISION_FP32 wire: WIRE_FP32 consistency {mode: MODE_SYNC}
        step_timeout_minutes: 30 max_skipped: 5)");
  }
}

TEST_F(JobFileTest, OptimizersHaveTorchsDefaults) {
  ExpectProto(Load(With("adam")).optimizer(),
              "algorithm: ALGORITHM_ADAM defaults {lr: 1e-3 beta1: 0.9 beta2: 0.999 eps: 1e-8}");
  ExpectProto(Load(With("adamw")).optimizer(), R"(algorithm: ALGORITHM_ADAMW
      defaults {lr: 1e-3 beta1: 0.9 beta2: 0.999 eps: 1e-8 weight_decay: 0.01})");
  ExpectProto(Load(With("rmsprop")).optimizer(),
              "algorithm: ALGORITHM_RMSPROP defaults {lr: 0.01 alpha: 0.99 eps: 1e-8}");
  ExpectProto(Load(With("adagrad")).optimizer(),
              "algorithm: ALGORITHM_ADAGRAD defaults {lr: 0.01 eps: 1e-10}");
}

TEST_F(JobFileTest, GroupsInheritWhatTheyLeaveOut) {
  const v1::Job job = Load(With(R"({name: adamw, lr: 3e-4, betas: [0.8, 0.95], amsgrad: true,
      groups: [{match: "*.bias", weight_decay: 0}]})"));
  ExpectProto(job.optimizer().groups(0), R"(match: "*.bias"
      settings {lr: 3e-4 beta1: 0.8 beta2: 0.95 eps: 1e-8 amsgrad: true})");
}

TEST_F(JobFileTest, RefusesWhatTorchRefuses) {
  EXPECT_EQ(Error(With("{name: sgd, lr: -1}")),
            R"(job.yaml:4: optimizer.lr must be at least 0, not "-1")");
  EXPECT_THAT(Error(With("{name: adam, betas: [0.9, 1]}")), HasSubstr("betas.1 must be less than"));
  EXPECT_THAT(Error(With("{name: adam, betas: 0.9}")), HasSubstr("must be a pair"));
  EXPECT_THAT(Error(With("{name: sgd, nesterov: true}")), HasSubstr("nesterov needs a momentum"));
  EXPECT_THAT(
      Error(With("{name: sgd, nesterov: true, momentum: 0.9, groups: [{match: a, dampening: 1}]}")),
      HasSubstr("optimizer.groups.0: nesterov needs"));
  EXPECT_THAT(Error(With("{name: adam, momentum: 0.9}")),
              HasSubstr("optimizer.momentum is a setting of sgd and rmsprop, not of adam"));
}

TEST_F(JobFileTest, SchedulesTakeOnlyTheirOwnSettings) {
  ExpectProto(Load(kMinimalJob + "schedule: poly").schedule(), "decay: DECAY_POLY power: 1");
  ExpectProto(Load(kMinimalJob + "schedule: {name: step, step_size: 5}").schedule(),
              "decay: DECAY_STEP step_size: 5 gamma: 0.1");
  EXPECT_THAT(Error(kMinimalJob + "schedule: step"), HasSubstr("schedule.step_size is required"));
  EXPECT_THAT(Error(kMinimalJob + "schedule: {name: cosine, gamma: 0.5}"),
              HasSubstr("gamma is not a setting of the cosine schedule"));
}

TEST_F(JobFileTest, TypoGivesLineAndSuggestionRatherThanMissingKey) {
  EXPECT_EQ(Error("task: t\nbatch_size: 8\nepochs: 2\n\noptimiser:\n  name: sgd\n"),
            R"(job.yaml:5: unknown key "optimiser"; did you mean "optimizer"?)");
  EXPECT_EQ(Error(With("\n  nmae: sgd")),
            R"(job.yaml:5: unknown key "nmae" in optimizer; did you mean "name"?)");
  EXPECT_EQ(Error(kMinimalJob + "schedule: cosin"),
            R"(job.yaml:5: schedule.name can't be "cosin"; did you mean "cosine"?)");
  EXPECT_THAT(Error(kMinimalJob + "lr: 0.1"), HasSubstr(R"(under "optimizer")"));
}

TEST_F(JobFileTest, AnotherTrainersKeyPointsToOurs) {
  EXPECT_THAT(Error(kMinimalJob + "eval_steps: 5"), HasSubstr("evaluation: {every_steps: N}"));
  EXPECT_THAT(Error(kMinimalJob + "early_stopping_patience: 5"), HasSubstr("early_stop: {"));
  EXPECT_THAT(Error(kMinimalJob + "gradient_accumulation_steps: 4"), HasSubstr("batch_size"));
  EXPECT_THAT(Error(kMinimalJob + "max_grad_norm: 1"), HasSubstr("clip_grad_norm"));
}

TEST_F(JobFileTest, NamesAMissingKey) {
  EXPECT_THAT(Error(kMinimalJob, {"task=null"}), HasSubstr("task is required"));
  EXPECT_THAT(Error("task: t\nepochs: 1\noptimizer: sgd"), HasSubstr("batch_size is required"));
  EXPECT_THAT(Error("task: t\nbatch_size: 1"), HasSubstr("epochs or steps is required"));
  EXPECT_EQ(Error(kMinimalJob + "steps: 3"),
            "job.yaml:5: steps can't be used with epochs (job.yaml:3); keep one");
}

TEST_F(JobFileTest, OverridesReachIntoMapsListsAndBareNames) {
  const v1::Job job =
      Load(kMinimalJob, {"optimizer.lr=0.5", "optimizer.groups.0.match='*.bias'",
                         "optimizer.groups.0.lr=0.25", "schedule=linear", "schedule.end_factor=0.5",
                         "args.hidden=[64,32]", "args.hidden.1=16", "args.tag=a=b"});
  ExpectProto(job.optimizer(), R"(algorithm: ALGORITHM_SGD defaults {lr: 0.5}
      groups {match: "*.bias" settings {lr: 0.25}})");
  ExpectProto(job.schedule(), "decay: DECAY_LINEAR end_factor: 0.5");
  EXPECT_EQ(job.args_json(), R"({"hidden":[64,16],"tag":"a=b"})");
}

TEST_F(JobFileTest, OverrideOfStepsOrEpochsReplacesTheOther) {
  EXPECT_EQ(Load(kMinimalJob, {"steps=7"}).steps(), 7);
  EXPECT_EQ(Load(kMinimalJob, {"steps=7"}).epochs(), 0);
  EXPECT_EQ(Load(kMinimalJob, {"steps=7", "epochs=3"}).steps(), 0);
}

TEST_F(JobFileTest, OverrideCanClearAnotherOptimizersSetting) {
  const v1::Job job =
      Load(With("{name: sgd, momentum: 0.9}"), {"optimizer.name=adam", "optimizer.momentum=null"});
  EXPECT_EQ(Settings(job), Settings(Load(With("adam"))));
}

TEST_F(JobFileTest, BadOverrideIsNamed) {
  EXPECT_EQ(Error(kMinimalJob, {"sead=1"}),
            R"(override "sead=1": unknown key "sead"; did you mean "seed"?)");
  for (const std::string text : {"seed", "seed=", "=1", "args..a=1", "seed=x", "task.a=1",
                                 "args.a=[1", "optimizer.groups.3.lr=1", "batch_size=0"}) {
    EXPECT_THAT(Error(kMinimalJob, {text}), StartsWith("override \"" + text + "\": "));
  }
  EXPECT_THAT(Error(kMinimalJob, {"args.data=caf\xe9"}), HasSubstr("not UTF-8"));
}

TEST_F(JobFileTest, ArgsBecomeTypedJsonWithOrigins) {
  const v1::Job job = Load(kMinimalJob + R"(args:
  z: 1e-3
  b: ["1e-3", '7', 010, 10_000, -2, no, "no", ~, nan, 1.2.3, !!str 5]
  a: {y: é, x: true}
)");
  EXPECT_EQ(job.args_json(), R"({"a":{"x":true,"y":"é"},)"
                             R"("b":["1e-3","7",10,10000,-2,false,"no",null,"nan","1.2.3","5"],)"
                             R"("z":0.001})");
  EXPECT_EQ(job.origins().at("task"), "job.yaml:1");
  EXPECT_EQ(job.origins().at("args"), "job.yaml:5");
  EXPECT_EQ(job.origins().at("args.a"), "job.yaml:8");
}

TEST_F(JobFileTest, YamlOutputReadsBackToTheSameSettings) {
  const std::string rest = R"(seed: 18446744073709551615
shuffle: false
drop_last: true
deterministic: true
wire: int8
clip_grad_norm: 0.30000000000000004
args: {"null": "~", "<<": "1", "a: b": [1e-8, 1e22, {"#": "x\n\"é\\"}], "": [], d: 2024_01, e: {}}
)";
  for (const char* optimizer : {"sgd", "adam", "adamw", "rmsprop", "adagrad"}) {
    for (const char* schedule :
         {"constant", "{name: linear, end_factor: 0.1, warmup_steps: 3}", "cosine",
          "{name: step, step_size: 2}", "{name: poly, power: 2}"}) {
      const v1::Job job = Load(With(optimizer) + rest + "schedule: " + schedule,
                               {"steps=9", "optimizer.groups=[{match: '*', maximize: true}]"});
      EXPECT_EQ(Settings(Load(JobToYaml(job))), Settings(job));
    }
  }
}

TEST_F(JobFileTest, AJobHasAnOptimizerOrATableOptimizerOrNeither) {
  const v1::Job neither = Load("task: t\nepochs: 1\nbatch_size: 1");
  EXPECT_FALSE(neither.has_optimizer());
  const v1::Job for_tables =
      Load(kMinimalJob + "table_optimizer: adagrad", {"optimizer=null", "table_optimizer.lr=0.5"});
  EXPECT_TRUE(for_tables.optimizer_is_for_tables());
  ExpectProto(for_tables.optimizer(), "algorithm: ALGORITHM_ADAGRAD defaults {lr: 0.5 eps: 1e-10}");
  for (const v1::Job& job : {neither, for_tables}) {
    EXPECT_EQ(Settings(Load(JobToYaml(job))), Settings(job));
  }
  EXPECT_THAT(Error(kMinimalJob + "table_optimizer: sgd"),
              StartsWith("job.yaml:5: table_optimizer can't be used with optimizer (job.yaml:4)"));
}

TEST_F(JobFileTest, OnlySyncModeUpdatesOnTheDevices) {
  for (const auto& [name, update] :
       {std::pair("auto", v1::UPDATE_UNSPECIFIED), std::pair("devices", v1::UPDATE_DEVICES),
        std::pair("shards", v1::UPDATE_SHARDS)}) {
    EXPECT_EQ(Load(JobToYaml(Load(kMinimalJob + "update: " + name))).update(), update);
  }
  EXPECT_THAT(Error(kMinimalJob + "update: device"), HasSubstr(R"(did you mean "devices"?)"));
  for (const char* mode :
       {"consistency={mode: async, max_staleness: 1}", "consistency={mode: local, steps: 2}"}) {
    EXPECT_THAT(Error(kMinimalJob + "update: devices", {mode}),
                StartsWith("job.yaml:5: update can't be devices"));
    EXPECT_EQ(Load(kMinimalJob + "update: shards", {mode}).update(), v1::UPDATE_SHARDS);
  }
}

TEST_F(JobFileTest, EvaluationIsAfterEachEpochUnlessAnIntervalIsGiven) {
  for (const auto& [written, expected] :
       {std::pair("{batch_size: 1}", "every_epochs: 1 batch_size: 1"),
        std::pair("{at_start: true}", "every_epochs: 1 at_start: true"),
        std::pair("{every_steps: 5}", "every_steps: 5"), std::pair("{every_epochs: 0}", ""),
        std::pair("{every_steps: 5, every_epochs: 2}", "every_steps: 5 every_epochs: 2")}) {
    const v1::Job job = Load(kMinimalJob + "evaluation: " + written);
    EXPECT_TRUE(job.has_evaluation());
    ExpectProto(job.evaluation(), expected);
    EXPECT_EQ(Settings(Load(JobToYaml(job))), Settings(job));
  }
  EXPECT_THAT(Error(kMinimalJob + "evaluation: 500"), HasSubstr("{every_steps: 500}"));
  EXPECT_THAT(Error(kMinimalJob + "evaluation: {batch_size: 0}"), HasSubstr("at least 1"));
}

TEST_F(JobFileTest, EarlyStopHasOneRuleAndAPatience) {
  const std::string text = kMinimalJob + "early_stop: {min: loss}";
  ExpectProto(Load(text).early_stop(), R"(rule {key: "loss"} patience: 3)");
  const v1::Job job = Load(text, {"early_stop.max='a: b'", "early_stop.patience=1"});
  ExpectProto(job.early_stop(), R"(rule {key: "a: b" maximize: true} patience: 1)");
  EXPECT_EQ(Settings(Load(JobToYaml(job))), Settings(job));
  EXPECT_THAT(Error(kMinimalJob + "early_stop: {patience: 2}"), HasSubstr("either max or min"));
  EXPECT_THAT(Error(text, {"early_stop.patience=0"}), HasSubstr("at least 1"));
}

TEST_F(JobFileTest, TheWireIsFp32UnlessALossyFormatIsNamed) {
  EXPECT_EQ(Load(kMinimalJob).wire(), v1::WIRE_FP32);
  EXPECT_EQ(Load(kMinimalJob + "wire: bf16").wire(), v1::WIRE_BF16);
  EXPECT_EQ(Load(kMinimalJob, {"wire=int8"}).wire(), v1::WIRE_INT8);
  EXPECT_THAT(Error(kMinimalJob + "wire: fp8"), HasSubstr("wire can't be \"fp8\""));
}

TEST_F(JobFileTest, YamlOutputNamesTheFolderAndShowsDefaults) {
  const std::string yaml = JobToYaml(Load(With("adam")));
  EXPECT_THAT(yaml, StartsWith("# Relative paths refer to " + folder().string() + "\n"));
  EXPECT_THAT(yaml, HasSubstr("  betas: [0.9, 0.999]\n  eps: 1.0e-08\n"));
}

}  // namespace
}  // namespace gradsum
