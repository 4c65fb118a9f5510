#pragma once

namespace gradsum {

// Process-wide settings that every gradsum program wants. Call it first in main.
void SetUpProcess();

}  // namespace gradsum
