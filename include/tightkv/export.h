#pragma once

// Every symbol is hidden unless it carries this mark.
#define TIGHTKV_API __attribute__((visibility("default")))
