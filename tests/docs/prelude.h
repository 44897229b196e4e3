/* The names that the C samples take for granted. */
#pragma once

#include <regroup/regroup.h>

extern regroup_job* job;
extern regroup_group* group;
extern float *input, *output;
extern size_t count;

#define LOCALS void
