#include "server/server_command.h"

int main(int argc, char** argv) {
  return gradsum::RunProgram("server", argc, argv, gradsum::DefineServerCommand);
}
