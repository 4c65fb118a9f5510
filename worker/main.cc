#include "worker/worker_command.h"

int main(int argc, char** argv) { return gradsum::WorkerMain(argc, argv); }
