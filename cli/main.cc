#include "cli/gradsum_main.h"

int main(int argc, char** argv) { return gradsum::GradsumMain(argc, argv); }
