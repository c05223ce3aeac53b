/// <reference path="./types/policy.d.ts" />

/** The functions that a policy exports. */
type Policy = typeof import('heddle:scheduler/policy@0.1.0');
