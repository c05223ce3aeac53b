/// <reference path="./interfaces/heddle-scheduler-cluster.d.ts" />
/// <reference path="./interfaces/heddle-scheduler-lines.d.ts" />
/// <reference path="./interfaces/heddle-scheduler-log.d.ts" />
/// <reference path="./interfaces/heddle-scheduler-types.d.ts" />
/// <reference path="./interfaces/heddle-scheduler-units.d.ts" />
declare module 'heddle:scheduler/policy@0.1.0' {
  export type Event = import('heddle:scheduler/types@0.1.0').Event;
  export type Instant = import('heddle:scheduler/types@0.1.0').Instant;
  export type JobId = import('heddle:scheduler/types@0.1.0').JobId;
  export type Manifest = import('heddle:scheduler/types@0.1.0').Manifest;
  export type Rejection = import('heddle:scheduler/types@0.1.0').Rejection;
  export type Resources = import('heddle:scheduler/types@0.1.0').Resources;
  export type * as HeddleSchedulerCluster010 from 'heddle:scheduler/cluster@0.1.0'; // import heddle:scheduler/cluster@0.1.0
  export type * as HeddleSchedulerLines010 from 'heddle:scheduler/lines@0.1.0'; // import heddle:scheduler/lines@0.1.0
  export type * as HeddleSchedulerLog010 from 'heddle:scheduler/log@0.1.0'; // import heddle:scheduler/log@0.1.0
  export type * as HeddleSchedulerTypes010 from 'heddle:scheduler/types@0.1.0'; // import heddle:scheduler/types@0.1.0
  export type * as HeddleSchedulerUnits010 from 'heddle:scheduler/units@0.1.0'; // import heddle:scheduler/units@0.1.0
  export function describe(): Manifest;
  /**
  * Takes a value for each setting in the manifest, or says what is wrong with them.
  *
  * @throws {string} To return the error of the result, throw it, or an `Error` that has it as its `payload`.
  */
  export function configure(settings: Array<[string, string]>, addOn: boolean): void;
  /**
  * Learns what changed. A new instance first gets the whole state this way.
  */
  export function observe(now: Instant, events: Array<Event>): void;
  /**
  * Has a plan made for a job with a hard deadline that it has just observed, or refuses the job.
  *
  * @throws {Rejection} To return the error of the result, throw it, or an `Error` that has it as its `payload`.
  */
  export function admit(now: Instant, job: JobId): void;
  /**
  * Acts, and says when to be called again if nothing changes.
  */
  export function schedule(now: Instant): Instant | undefined;
  /**
  * Why this job is being held, for a person to read. A policy that leaves room unused must
  * answer, or the host takes it to be broken.
  */
  export function explain(job: JobId): string | undefined;
  /**
  * What each queue is due now, if the policy has such a notion.
  */
  export function shares(): Array<[string, Resources]>;
  export type Option<T> = { tag: 'none' } | { tag: 'some', val: T };
  export type Result<T, E> = { tag: 'ok', val: T } | { tag: 'err', val: E };
}
