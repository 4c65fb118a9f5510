#include "cli/gradsum_main.h"
#include "tests/end_to_end/tasks/faults.h"
#include "tests/end_to_end/tasks/tasks.h"
#include "tests/support/quick_exit.h"

int main(int argc, char** argv) {
  gradsum::test::PlantFault();
  gradsum::test::LimitMemory();
  gradsum::TaskRegistry tasks;
  gradsum::test::AddTestTasks(tasks);
  gradsum::test::AddNormedTask(tasks);
  gradsum::test::AddRatingsTask(tasks);
  gradsum::test::AddOwnOptimizerTasks(tasks);
  gradsum::test::AddNeighboursTask(tasks);
  gradsum::test::ExitQuickly(gradsum::GradsumMain(argc, argv, tasks));
}
