//! Services shared by every layer of UCR.
